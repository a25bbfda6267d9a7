#include "kernels.h"

typedef void (*Kernel)(const void *);

// A program is a run of calls: [kernel address, argument count, arguments...].
// One thread team runs all of it, so a whole forward pass forks once.
void run(const i64 *program, i64 words, i64 threads) {
#pragma omp parallel num_threads(threads)
  for (const i64 *call = program; call < program + words; call += 2 + call[1])
    ((Kernel)call[0])(call + 2);
}
