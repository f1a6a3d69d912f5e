// The calls that clang's sanitizers plant in a kernel, answered by our own checks.
#include <string.h>

#include "runtime.h"

static inline void on_access(const void* address, size_t size, bool write) {
  if (!is_private(address) && size) check_access(address, size, write);
}

#define ACCESS_HOOKS(prefix, size)                                                   \
  EXPORT void prefix##read##size(void* address) { on_access(address, size, false); } \
  EXPORT void prefix##write##size(void* address) { on_access(address, size, true); }
#define SIZED_HOOKS(size) ACCESS_HOOKS(__tsan_, size) ACCESS_HOOKS(__tsan_unaligned_, size)
SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)

EXPORT void __tsan_init(void) {}

EXPORT void* __tsan_memcpy(void* target, const void* source, size_t size) {
  on_access(source, size, false);
  on_access(target, size, true);
  return memmove(target, source, size);
}

EXPORT void* __tsan_memset(void* target, int value, size_t size) {
  on_access(target, size, true);
  return memset(target, value, size);
}

typedef struct {
  const char* file;
  uint32_t line, column;
} Location;

typedef struct {
  uint16_t kind, info;
  char name[];
} Type;

typedef struct {
  Location location;
  const Type* type;
  uint8_t log_alignment;
} TypeCheck;

typedef struct {
  Location location;
  const Type* array;
} BoundsCheck;

static void check_alignment(const void* address, int alignment) {
  // Private variables live in registers, which have no alignment.
  if (is_private(address) || !((uintptr_t)address & (alignment - 1))) return;
  fail(
      "misaligned", "an access needs %d-byte alignment, at %s", alignment,
      describe_address(address));
}

EXPORT void __ubsan_handle_type_mismatch_v1(const TypeCheck* check, const void* address) {
  check_alignment(address, 1 << check->log_alignment);
}

EXPORT void sim_check_copy(void* target, int target_alignment, void* source, int source_alignment) {
  check_alignment(source, source_alignment);
  check_alignment(target, target_alignment);
}

EXPORT void __ubsan_handle_out_of_bounds(const BoundsCheck* check, uintptr_t index) {
  fail("overrun", "index %d is outside %s", (int)index, check->array->name);
}

EXPORT void sim_bad_element(long index, int width) {
  fail("overrun", "index %ld is outside a vector of %d", index, width);
}
