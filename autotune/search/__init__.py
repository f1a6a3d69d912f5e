"""The search: studies, the child process, verification and timing."""
