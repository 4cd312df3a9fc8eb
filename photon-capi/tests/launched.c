/* A rank that says how large its job is. Its argument adds a hardship:
 *
 *   helpers   Each rank runs this program as a helper, which is refused.
 *   death     The last rank is killed, and the others go on without it.
 */
#include "support.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static void run_helper(const char *program)
{
    int status;
    if (fork() == 0)
        _exit(execl(program, program, "helper", (char *)NULL));
    CHECK(wait(&status) > 0 && status == 0);
}

static int count(photon_coll_comm group)
{
    int one = 1, total = 0;
    struct photon_collective_t sum = {PHOTON_COLLECTIVE_ALLREDUCE, .group = group, .in = &one,
                                      .out = &total, .count = 1, .datatype = PHOTON_INT32,
                                      .op = PHOTON_COLL_OP_SUM};
    OK(photon_collective_run(0, &sum));
    return total;
}

int main(int argc, char **argv)
{
    const char *hardship = argc > 1 ? argv[1] : "";
    struct photon_config_t config = {.meta_exch = PHOTON_EXCH_PMI};
    if (!strcmp(hardship, "helper")) {
        REFUSED(photon_init(&config), "is no rank");
        return 0;
    }
    OK(photon_init(&config));
    if (!strcmp(hardship, "helpers"))
        run_helper(argv[0]);

    int rank = photon_rank(), size = count(NULL), ranks[8];
    CHECK(size == photon_size() && size <= 8);
    OK(photon_exchange(&rank, ranks, sizeof rank));
    if (!strcmp(hardship, "death")) {
        if (rank == --size)
            raise(SIGKILL);
        /* A launcher that ends the job has done so by then. */
        sleep(2);
        photon_coll_comm survivors;
        OK(photon_collective_comm_create(ranks, size, size + 1, &survivors));
        CHECK(count(survivors) == size);
    }
    OK(photon_finalize());
    printf("rank %d of %d passed\n", rank, size);
    return 0;
}
