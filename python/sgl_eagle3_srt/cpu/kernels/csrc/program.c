#include "kernels.h"

typedef void (*Kernel)(const void *);

// A program is a run of calls: [kernel address, argument count, arguments...].
// One thread team runs all of it, so a whole forward pass forks once.
void run(const i64 *program, i64 words, i64 threads) {
#pragma omp parallel num_threads(threads)
  for (const i64 *call = program; call < program + words; call += 2 + call[1])
    ((Kernel)call[0])(call + 2);
}

void *scratch(i64 bytes) {
  static _Thread_local void *memory;
  static _Thread_local i64 size;
  if (bytes > size) {
    free(memory);
    memory = aligned_alloc(4096, size = CEIL(2 * bytes, 4096) * 4096);
    if (!memory) abort();
  }
  return memory;
}
