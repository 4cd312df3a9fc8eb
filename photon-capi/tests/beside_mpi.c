/* Initialises Photon after MPI, which has to go on working. With the argument `linked`, libphoton
 * was built with this program's MPI, and takes its communicators too. */
#include "support.h"

#include <mpi.h>

static void run_job(struct photon_config_t config, MPI_Comm comm)
{
    int rank, size, sum;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    config.address = config.nproc = 0;
    OK(photon_init(&config));
    CHECK(config.address == rank && config.nproc == size);

    /* A get finishes while its target sits in MPI. */
    struct window w = open_window(16, 0);
    buffer into = at(w.own, 8);
    w.words[0] = 50 + rank;
    MPI_Barrier(comm);
    for (int turn = 0; turn < size; turn++) {
        if (turn == rank) {
            OK(photon_get_with_completion(NEXT, 8, &into, &w.next, id(1), id(0), NO_RCE));
            expect_local(1);
            CHECK(w.words[1] == 50u + NEXT);
        }
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
        CHECK(sum == size * (size - 1) / 2);
    }
    close_window(&w);
    OK(photon_finalize());
}

static void check_ranks(MPI_Comm comm)
{
    int size, ranks = 1;
    struct photon_collective_t call = {
        PHOTON_COLLECTIVE_ALLREDUCE, NULL, 0, NULL, &ranks, 1, PHOTON_INT32, PHOTON_COLL_OP_SUM};
    MPI_Comm_size(comm, &size);
    OK(photon_collective_run(0, &call));
    CHECK(ranks == size);
}

/* A second init does nothing for the same ranks, and for others it needs a context. */
static void run_two_jobs(MPI_Comm half)
{
    MPI_Comm comm = MPI_COMM_WORLD, copy;
    photon_context context;
    struct photon_config_t config = configuration(PHOTON_EXCH_MPI), all = configuration(PHOTON_EXCH_PMI);
    config.comm = &comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    OK(photon_init(&config));
    comm = copy;
    OK(photon_init(&config));
    OK(photon_init(&all));
    MPI_Comm_free(&comm);
    OK(photon_init(&config));
    comm = half;
    REFUSED(photon_init(&config), "photon_context_create");

    OK(photon_context_create(&context));
    OK(photon_context_switch(context, NULL));
    OK(photon_init(&config));
    OK(photon_init(&config));
    REFUSED(photon_init(&all), "photon_context_create");
    OK(photon_context_switch(PHOTON_CONTEXT_DEFAULT, NULL));
    check_ranks(MPI_COMM_WORLD);
    OK(photon_finalize());
    OK(photon_context_switch(context, NULL));
    check_ranks(half);
    OK(photon_finalize());
    OK(photon_context_switch(PHOTON_CONTEXT_DEFAULT, NULL));
    OK(photon_context_free(context));
}

int main(int argc, char **argv)
{
    int rank, size;
    struct photon_config_t from_mpi = configuration(PHOTON_EXCH_MPI);
    REFUSED(photon_init(&from_mpi), "MPI_Init");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    run_job(configuration(PHOTON_EXCH_PMI), MPI_COMM_WORLD);

    if (argc > 1 && !strcmp(argv[1], "linked")) {
        run_job(from_mpi, MPI_COMM_WORLD);
        MPI_Comm half;
        MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
        from_mpi.comm = &half;
        run_job(from_mpi, half);
        run_two_jobs(half);
        MPI_Comm_free(&half);
    } else {
        REFUSED(photon_init(&from_mpi), "another MPI");
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(MPI_Finalize() == MPI_SUCCESS);
    printf("rank %d of %d passed\n", rank, size);
    return 0;
}
