"""One file for each command, named after it. Each imports what is slow only when it runs."""
