// Writes findings where the parent process can read them.
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "runtime.h"

Report* report;

void capture(Trace* trace, void* frame) {
  trace->depth = 0;
  for (void** link = frame; current && is_private(link); link = link[0]) {
    if (trace->depth == MAX_FRAMES) break;
    trace->frames[trace->depth++] = (uintptr_t)link[1];
  }
}

static void locate(Finding* finding, const Trace* trace) {
  if (trace) {
    finding->trace = *trace;
  } else {
    capture(&finding->trace, __builtin_frame_address(0));
  }
}

void fail_at(const Trace* trace, const char* kind, const char* format, ...) {
  Finding* error = &report->error;
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(error->message, sizeof error->message, format, arguments);
  if (current && length < (int)sizeof error->message) {
    const uint32_t* group = current->position.group;
    snprintf(
        error->message + length, sizeof error->message - length,
        " (thread %u of threadgroup %u,%u,%u)", current->position.index, group[0], group[1],
        group[2]);
  }
  snprintf(error->kind, sizeof error->kind, "%s", kind);
  locate(error, trace);
  _exit(0);
}

void warn_at(const Trace* trace, const char* message) {
  Finding* warning = &report->warning;
  if (warning->kind[0]) return;
  snprintf(warning->kind, sizeof warning->kind, "warning");
  snprintf(warning->message, sizeof warning->message, "%s", message);
  locate(warning, trace);
}
