// Shares loops among the threads of a parallel region, which all run the same code.
//
// An OpenMP barrier waits for every thread, so each moment that one loses its core to Ray is lost
// on all cores. Here they wait for tasks instead. A thread that is away holds up only the tasks it
// had taken, and when it returns it skips the loops that the others have finished.
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include <omp.h>

#define SPIN_S 100e-6

typedef struct {
    _Alignas(64) _Atomic int64_t taken; // tasks, counted across all loops
    _Alignas(64) _Atomic int64_t finished;
} Team;

typedef struct {
    Team *team;
    int64_t passed;           // the tasks of all earlier loops
    int64_t first, next, end; // the run of tasks that it has taken
} Worker;

// The worker's next task of a loop of `count`, or -1 when all are taken.
static inline int64_t take(Worker *worker, int64_t count) {
    if (worker->next == worker->end) {
        if (worker->end > worker->first) worker->team->finished += worker->end - worker->first;
        int64_t first = worker->team->taken, last = worker->passed + count, run;
        do {
            if (first >= last) {
                worker->first = worker->end;
                worker->passed = last;
                return -1;
            }
            // Long runs keep reads sequential, and short ones at the end keep the threads level.
            run = 1 + (last - first - 1) / (omp_get_num_threads() + 1);
        } while (!atomic_compare_exchange_weak(&worker->team->taken, &first, first + run));
        worker->first = worker->next = first;
        worker->end = first + run;
    }
    return worker->next++ - worker->passed;
}

#define FOR_SHARED(worker, task, count) for (int64_t task; (task = take(worker, count)) >= 0;)

// Returns when all earlier loops are finished.
static inline void await(Worker *worker) {
    double since_s = 0;
    for (int64_t spins = 1; worker->team->finished < worker->passed; spins++) {
        if (spins % 64) continue;
        if (!since_s) since_s = omp_get_wtime();
        // An idle core is what lets the kernel move the missing thread onto it.
        if (omp_get_wtime() - since_s > SPIN_S) nanosleep(&(struct timespec){.tv_nsec = 1000}, 0);
    }
}
