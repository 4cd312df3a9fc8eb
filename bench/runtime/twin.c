/* MPI's side of the benchmark, as a library that is built once for each MPI.
 * Each loop mirrors the one of the same name in src/beside.rs, and returns the same checksum. */

#include <mpi.h>
#include <stdint.h>
#include <stddef.h>

static int rank;

void twin_init(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
}

void twin_finalize(void) { MPI_Finalize(); }

uint64_t twin_message(uint64_t count) {
    uint64_t sum = 0, value;
    for (uint64_t i = 0; i < count; i++) {
        if (rank == 0) MPI_Send(&i, 1, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(&value, 1, MPI_UINT64_T, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(&value, 1, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD);
        sum += value;
    }
    return sum;
}

uint64_t twin_barrier(uint64_t count) {
    for (uint64_t i = 0; i < count; i++) MPI_Barrier(MPI_COMM_WORLD);
    return 0;
}

uint64_t twin_allreduce(uint64_t count) {
    uint64_t sum = 0, total;
    for (uint64_t i = 0; i < count; i++) {
        MPI_Allreduce(&i, &total, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        sum += total;
    }
    return sum;
}
