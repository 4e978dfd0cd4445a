// Divides loops among the threads of a parallel region, which all run the same code.
//
// An OpenMP barrier waits for every thread, so each moment that one loses its core to Ray is lost
// on all cores. Here they wait for tasks instead. A thread that is away holds up only the task it
// had taken, and when it returns it skips the loops that the others have finished.
//
// A loop is cut into a queue for each thread, which empties its own and then steals from the others.
// So a thread mostly gets the same rows in one loop after another, and finds them in its own cache.
//
// A late thread must count the same loops as the others did, so whatever decides a loop's length
// is never overwritten within a call.
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include <omp.h>

#define SPIN_S 100e-6

typedef struct {
    _Alignas(64) _Atomic int64_t value;
} Counter; // it counts on from loop to loop

typedef struct {
    Counter *finished, *taken; // the second has one for each queue
    int queues, own;
    int emptied;          // the queues of this loop in which it has found no more
    int64_t done;         // the tasks of this loop that it has taken
    int64_t passed, base; // the tasks of all earlier loops, and where `taken` stands after them
} Worker;

// The worker's next task of a loop of `count`, or -1 when all are taken.
static inline int64_t take(Worker *worker, int64_t count) {
    for (int queues = worker->queues; worker->emptied < queues; worker->emptied++) {
        int queue = (worker->own + worker->emptied) % queues;
        int64_t first = count * queue / queues, end = count * (queue + 1) / queues;
        _Atomic int64_t *counter = &worker->taken[queue].value;
        for (int64_t seen = *counter, next; (next = MAX(seen - worker->base, 0)) < end - first;)
            if (atomic_compare_exchange_weak(counter, &seen, worker->base + next + 1))
                return worker->done++, first + next;
    }
    if (worker->done) worker->finished->value += worker->done;
    worker->passed += count, worker->base += CEIL_DIV(count, worker->queues);
    worker->emptied = worker->done = 0;
    return -1;
}

#define FOR_TASKS(worker, task, count) for (int64_t task; (task = take(worker, count)) >= 0;)

// Returns when all earlier loops are finished.
static inline void await(Worker *worker) {
    double since_s = 0;
    for (int64_t spins = 1; worker->finished->value < worker->passed; spins++) {
        if (spins % 64) continue;
        if (!since_s) since_s = omp_get_wtime();
        // An idle core is what lets the kernel move the missing thread onto it.
        if (omp_get_wtime() - since_s > SPIN_S) nanosleep(&(struct timespec){.tv_nsec = 1000}, 0);
    }
}

// Has `threads` run `call`, in which `worker` is each one's own.
#define IN_TEAM(threads, call)                                                                    \
    Counter counters[1 + threads];                                                                \
    memset(counters, 0, sizeof counters);                                                         \
    _Pragma("omp parallel num_threads(threads)") {                                                \
        Worker own = {counters, counters + 1, threads, omp_get_thread_num()}, *worker = &own;     \
        call;                                                                                     \
    }
