// Device and threadgroup memory, with a record of who last read and wrote each writable byte.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

// Every buffer and threadgroup variable lies alone in the middle of a slot of address space, so
// that an address far outside it still names it and lands in no other.
enum { SLOTS = 96, SLOT_BITS = 32, PAGE = 4096, THREADGROUP_BYTES = 32768 };

// Accesses by threads with ids from `low` to `high`. Time 0 means none.
typedef struct {
  uint32_t low, high, time;
} Access;

typedef struct {
  Access write, read;
} History;

typedef struct {
  const char* name;
  char* start;
  size_t size;
  History* history;   // NULL when the memory is read-only.
  void* declaration;  // Set for threadgroup memory only.
  bool initialised;
} Region;

// The times of the latest barriers that order one kind of memory.
typedef struct {
  uint32_t group, simdgroup[MAX_THREADS / SIM_LANES];
} Barriers;

static char* arena;
static Region regions[SLOTS];
static size_t region_count, threadgroup_bytes;
static uintptr_t constants_start, constants_end;
static uint32_t now = 1;
static Barriers all_barriers, device_barriers, threadgroup_barriers;

// A write that conflicts with another thread's. It is harmless if it changes nothing, which is
// known only once it has been made.
static struct {
  const char* address;
  size_t size;
  uint32_t rival;
  char before[256];
  Trace trace;
} contested;

static void* map(void* address, size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* memory = mmap(address, size, protection, flags, -1, 0);
  if (memory == MAP_FAILED) fail("crash", "the simulator cannot map %zu bytes", size);
  return memory;
}

void reserve_memory(uintptr_t image_start, uintptr_t image_end) {
  arena = map(NULL, (size_t)SLOTS << SLOT_BITS, PROT_NONE);
  constants_start = image_start;
  constants_end = image_end;
}

static Region* add_region(const char* name, size_t size, size_t misalignment, bool writable) {
  size_t half_slot = (size_t)1 << (SLOT_BITS - 1);
  if (region_count == SLOTS || size > half_slot - PAGE) {
    fail("limit", "the simulator has no room for %s", name);
  }
  char* middle = arena + (region_count << SLOT_BITS) + half_slot;
  map(middle, size + PAGE, PROT_READ | PROT_WRITE);
  Region* region = &regions[region_count++];
  *region = (Region){name, middle + misalignment, size};
  if (writable) region->history = map(NULL, (size + 1) * sizeof(History), PROT_READ | PROT_WRITE);
  return region;
}

void* place_buffer(const Buffer* buffer) {
  Region* region = add_region(buffer->name, buffer->size, buffer->misalignment, buffer->output);
  region->initialised = buffer->initialised;
  memcpy(region->start, buffer->data, buffer->size);
  return region->start + buffer->origin;
}

EXPORT void* sim_threadgroup_memory(const char* name, size_t size, size_t alignment) {
  void* declaration = __builtin_return_address(0);
  for (Region* region = regions; region < regions + region_count; region++) {
    if (region->declaration == declaration) return region->start;
  }
  threadgroup_bytes = (threadgroup_bytes + alignment - 1) / alignment * alignment + size;
  if (threadgroup_bytes > THREADGROUP_BYTES) {
    fail(
        "limit", "%zu bytes of threadgroup memory exceed %d", threadgroup_bytes, THREADGROUP_BYTES);
  }
  // Aligned as it was declared and no better, which is all that Metal promises.
  Region* region = add_region(name, size, alignment % PAGE, true);
  region->declaration = declaration;
  return region->start;
}

void collect_outputs(const Launch* launch) {
  for (uint32_t i = 0; i < launch->buffer_count; i++) {
    const Buffer* buffer = &launch->buffers[i];
    if (!buffer->output) continue;
    size_t missing = 0, first = 0;
    for (size_t byte = 0; byte < buffer->size && !buffer->initialised; byte++) {
      if (!regions[i].history[byte].write.time && !missing++) first = byte;
    }
    if (missing) {
      size_t item = buffer->item_size;
      fail(
          "unwritten", "%zu of the %zu elements of %s were never written, the first at index %zu",
          (missing + item - 1) / item, buffer->size / item, buffer->name, first / item);
    }
    memcpy(buffer->data, regions[i].start, buffer->size);
  }
}

void order_threadgroup(int fences) {
  all_barriers.group = ++now;
  if (fences & SIM_FENCE_DEVICE) device_barriers.group = now;
  if (fences & SIM_FENCE_THREADGROUP) threadgroup_barriers.group = now;
}

void order_simdgroup(uint32_t simdgroup, int fences) {
  all_barriers.simdgroup[simdgroup] = ++now;
  if (fences & SIM_FENCE_DEVICE) device_barriers.simdgroup[simdgroup] = now;
  if (fences & SIM_FENCE_THREADGROUP) threadgroup_barriers.simdgroup[simdgroup] = now;
}

static bool within(Access access, uint32_t threads) {
  return (access.low ^ current->id) < threads && (access.high ^ current->id) < threads;
}

// Each group has threadgroup memory of its own, so another group's access is no access at all.
static bool happened(const Region* region, Access access) {
  return access.time && (!region->declaration || within(access, MAX_THREADS));
}

static bool ordered(const Barriers* barriers, Access access) {
  if (within(access, 1)) return true;
  if (within(access, MAX_THREADS) && access.time < barriers->group) return true;
  return within(access, SIM_LANES) &&
         access.time < barriers->simdgroup[current->position.simdgroup];
}

// Any barrier orders threadgroup memory, since MLX's own gemv relies on one without flags.
static bool concurrent(const Region* region, Access access) {
  const Barriers* barriers = region->declaration ? &all_barriers : &device_barriers;
  return happened(region, access) && !ordered(barriers, access);
}

static Access joined(const Region* region, Access earlier) {
  Access access = {current->id, current->id, now};
  if (!concurrent(region, earlier)) return access;
  if (earlier.low < access.low) access.low = earlier.low;
  if (earlier.high > access.high) access.high = earlier.high;
  return access;
}

static uint32_t rival_in(Access access) {
  return access.low == current->id ? access.high : access.low;
}

static Region* region_at(const void* address) {
  size_t slot = ((uintptr_t)address - (uintptr_t)arena) >> SLOT_BITS;
  return slot < region_count ? &regions[slot] : NULL;
}

const char* describe_address(const void* address) {
  static char text[160];
  const Region* region = region_at(address);
  if (!region) return "an address outside every buffer and variable";
  snprintf(
      text, sizeof text, "byte %td of %s, which has %zu", (const char*)address - region->start,
      region->name, region->size);
  return text;
}

static _Noreturn void race(const Trace* trace, const char* what, const void* at, uint32_t rival) {
  bool near = (rival ^ current->id) < MAX_THREADS;
  fail_at(
      trace, "race", "%s by thread %u of %s, at %s", what, rival % MAX_THREADS,
      near ? "this group with no barrier that orders them" : "another group", describe_address(at));
}

void settle_write(void) {
  if (!contested.size) return;
  if (memcmp(contested.address, contested.before, contested.size) != 0) {
    race(&contested.trace, "a write follows a different write", contested.address, contested.rival);
  }
  contested.size = 0;
}

static void contest(const char* address, uint32_t rival) {
  if (!contested.size) {
    contested.address = address;
    contested.rival = rival;
    capture(&contested.trace, __builtin_frame_address(0));
  }
  bool adjacent = address == contested.address + contested.size;
  if (!adjacent || contested.size == sizeof contested.before) {
    race(NULL, "a write follows a write", address, rival);
  }
  contested.before[contested.size++] = *address;
}

static void record_write(const Region* region, const char* address, History* byte) {
  if (concurrent(region, byte->read)) {
    race(NULL, "a write follows a read", address, rival_in(byte->read));
  }
  if (concurrent(region, byte->write)) contest(address, rival_in(byte->write));
  byte->write = joined(region, byte->write);
}

static void record_read(const Region* region, const char* address, History* byte) {
  if (concurrent(region, byte->write)) {
    race(NULL, "a read follows a write", address, rival_in(byte->write));
  }
  if (!region->initialised && !happened(region, byte->write)) {
    fail("uninitialised", "a read comes before any write, at %s", describe_address(address));
  }
  if (region->declaration && !ordered(&threadgroup_barriers, byte->write)) {
    warn_at(
        NULL, "no barrier with mem_threadgroup lies between this read and another thread's write");
  }
  byte->read = joined(region, byte->read);
}

void check_access(const void* address, size_t size, bool write) {
  settle_write();
  uintptr_t number = (uintptr_t)address;
  if (!write && number >= constants_start && number + size <= constants_end) return;
  const Region* region = region_at(address);
  size_t offset = region ? number - (uintptr_t)region->start : 0;
  if (!region || offset > region->size || size > region->size - offset) {
    fail("overrun", "%zu-byte %s at %s", size, write ? "write" : "read", describe_address(address));
  }
  if (!region->history) {
    if (write) fail("overrun", "a write to an input, at %s", describe_address(address));
    return;
  }
  for (size_t i = offset; i < offset + size; i++) {
    if (write) {
      record_write(region, region->start + i, &region->history[i]);
    } else {
      record_read(region, region->start + i, &region->history[i]);
    }
  }
}
