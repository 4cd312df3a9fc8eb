/* Sorts random keys across all PEs. Each PE owns one range of values, and the others put their keys of that
 * range into its inbox, at places that they reserve with an atomic.
 *
 *     oshcc -O2 bucket_sort.c -o bucket_sort && oshrun -np 4 ./bucket_sort [KEYS_PER_PE]
 */
#include <inttypes.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Static variables are symmetric: a PE names another's by the address of its own. */
static size_t received, most, first_place, total;
static uint64_t checksum, wrong;
static uint32_t greatest;

static void *require(void *memory, const char *what)
{
    if (!memory) {
        fprintf(stderr, "PE %d has no memory for %s\n", shmem_my_pe(), what);
        shmem_global_exit(1);
    }
    return memory;
}

static int owner(uint32_t key, int pes) { return (int)((uint64_t)key * pes >> 32); }

static int ascending(const void *a, const void *b)
{
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

static double now(void)
{
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int argc, char **argv)
{
    char *end = "";
    long long wanted = argc > 1 ? strtoll(argv[1], &end, 10) : 1000000;
    if (*end || wanted < 1 || wanted > UINT32_MAX) {
        fprintf(stderr, "usage: %s [KEYS_PER_PE]\n", argv[0]);
        return 2;
    }
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes();
    const size_t count = wanted;
    uint32_t *keys = require(calloc(count, sizeof *keys), "its keys");
    uint32_t *buckets = require(calloc(count, sizeof *buckets), "its buckets");
    size_t *sizes = require(calloc(3 * pes, sizeof *sizes), "its counts");
    size_t *starts = sizes + pes, *places = starts + pes;
    uint64_t state = me;
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        checksum += keys[i] = state >> 32;
    }
    shmem_barrier_all();
    double start = now();

    /* Group the keys by their owners. */
    for (size_t i = 0; i < count; i++)
        sizes[owner(keys[i], pes)]++;
    for (int pe = 0; pe < pes; pe++)
        starts[pe] = sizes[pe] + (pe ? starts[pe - 1] : 0);
    for (size_t i = 0; i < count; i++)
        buckets[--starts[owner(keys[i], pes)]] = keys[i];

    /* Reserve room on each owner. The barrier completes the atomics, and the fullest inbox sizes all. */
    for (int pe = 0; pe < pes; pe++)
        shmem_atomic_fetch_add_nbi(&places[pe], &received, sizes[pe], pe);
    shmem_barrier_all();
    shmem_max_reduce(SHMEM_TEAM_WORLD, &most, &received, 1);
    uint32_t *inbox = require(shmem_malloc(most * sizeof *inbox), "its inbox: raise SHMEM_SYMMETRIC_SIZE");

    for (int step = 0; step < pes; step++) {
        int pe = (me + step) % pes;
        shmem_put_nbi(inbox + places[pe], buckets + starts[pe], sizes[pe], pe);
    }
    shmem_barrier_all();
    qsort(inbox, received, sizeof *inbox, ascending);
    greatest = received ? inbox[received - 1] : 0;
    shmem_sum_exscan(SHMEM_TEAM_WORLD, &first_place, &received, 1);
    shmem_barrier_all();
    double seconds = now() - start;

    /* No key is lost or changed, and none is below those of the PE before. */
    for (size_t i = 0; i < received; i++)
        checksum -= inbox[i];
    wrong = me > 0 && received > 0 && inbox[0] < shmem_g(&greatest, me - 1);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &checksum, &checksum, 1);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &wrong, &wrong, 1);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &total, &received, 1);
    if (checksum || wrong || total != count * pes) {
        fprintf(stderr, "the keys are not sorted\n");
        shmem_global_exit(1);
    }
    if (total / 2 - first_place < received)
        printf("sorted %zu keys on %d PEs in %.3f s; the median is %" PRIu32 "\n", total, pes, seconds,
               inbox[total / 2 - first_place]);

    shmem_free(inbox);
    free(sizes);
    free(buckets);
    free(keys);
    shmem_finalize();
    return 0;
}
