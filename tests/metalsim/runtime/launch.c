// Runs one launch in a child process, so that no kernel can harm the tests.
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "runtime.h"

enum { MAX_BUFFERS = 31, MOST_RETRIES = 1000 };

static uintptr_t kernel_end;

// Whether the kernel's own code runs here, in a function whose frame leads to all of its callers.
static int has_frame(uintptr_t address) {
  if (address < report->image || address >= kernel_end) return 0;
  const uint8_t* code = (const uint8_t*)address;
  // These push the frame pointer, set it, return, and jump to a library.
  return code[0] != 0x55 && memcmp(code, "\x48\x89\xe5", 3) && code[0] != 0xc3 &&
         memcmp(code, "\xff\x25", 2);
}

static void on_signal(int number, siginfo_t* info, void* context) {
  const greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  static int retries;
  if (number == SIGVTALRM && !has_frame(registers[REG_RIP]) && retries++ < MOST_RETRIES) return;
  Trace callers, trace = {1, {registers[REG_RIP] + 1}};
  capture(&callers, (void*)registers[REG_RBP]);
  for (uint64_t i = 0; i < callers.depth && trace.depth < MAX_FRAMES; i++) {
    trace.frames[trace.depth++] = callers.frames[i];
  }
  if (number == SIGVTALRM) fail_at(&trace, "timeout", "the kernel did not finish");
  if (number == SIGFPE) fail_at(&trace, "crash", "integer division by zero");
  fail_at(&trace, "crash", "the kernel stopped on signal %d", number);
}

static void catch_signals(uint32_t seconds) {
  static char stack[1 << 16];
  sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
  struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGVTALRM};
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
    sigaction(numbers[i], &action, NULL);
  }
  signal(SIGINT, SIG_DFL);
  // Processor time, so that a loaded machine does not turn a slow kernel into a hung one.
  struct itimerval timer = {.it_value = {seconds, 0}, .it_interval = {0, 1000}};
  setitimer(ITIMER_VIRTUAL, &timer, NULL);
}

static _Noreturn void run_child(const Launch* launch, Entry* entry, void* image_end) {
  report = launch->report;
  kernel_end = (uintptr_t)image_end;
  catch_signals(launch->seconds);
  reserve_memory(report->image, (uintptr_t)image_end);
  void* pointers[MAX_BUFFERS];
  for (uint32_t i = 0; i < launch->buffer_count; i++) {
    pointers[i] = place_buffer(&launch->buffers[i]);
  }
  run_grid(launch, entry, pointers);
  collect_outputs(launch);
  report->finished = 1;
  _exit(0);
}

EXPORT void sim_launch(const Launch* launch) {
  void* library = dlopen(launch->library, RTLD_NOW);
  if (!library) {
    Finding* error = &launch->report->error;
    snprintf(error->kind, sizeof error->kind, "compile");
    snprintf(error->message, sizeof error->message, "not simulated: %s", dlerror());
    return;
  }
  Entry* entry = (Entry*)dlsym(library, "sim_entry");
  void* image_end = dlsym(library, "_end");
  Dl_info image;
  dladdr((void*)entry, &image);
  launch->report->image = (uintptr_t)image.dli_fbase;
  // The bare system call: fork() would run other libraries' handlers, which stop their threads.
  pid_t child = syscall(SYS_fork);
  if (child == 0) run_child(launch, entry, image_end);
  while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
  dlclose(library);
}
