/* A program that is C99, C11 and C++ at once. With -DPROFILED it counts its puts, and with -DWITH_MPI it uses MPI
 * too, which it starts first if it is given an argument. */
#include "support.h"

#include <mpp/shmem.h>
#include <pshmem.h>
#include <shmemx.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

static long word;
static int puts_made;

#ifdef PROFILED
void shmem_long_p(long *dest, long value, int pe)
{
    puts_made++;
    pshmem_long_p(dest, value, pe);
}
#endif

int main(int argc, char **argv)
{
#ifdef WITH_MPI
    if (argc > 1)
        MPI_Init(&argc, &argv);
#endif
    shmem_init();
    const int me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes;
    shmem_pcontrol(1, argc, argv);
    shmem_long_p(&word, next, next);
    shmem_int64_p(&word, next, next);
    shmem_barrier_all();
    CHECK(word == me && (shmem_ptr(&word, next) || getenv("STATICS_STAY")));
#ifdef PROFILED
    puts_made--;
#endif
    CHECK(puts_made == 0);
#ifdef __cplusplus
    static std::complex<double> number(1, 2);
    static volatile int flag = 1;
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &number, &number, 1);
    shmem_int_wait_until(&flag, SHMEM_CMP_EQ, 1);
    CHECK(number.imag() == 2 * pes && shmem_g(SHMEM_CTX_DEFAULT, &word, next) == next && shmem_sync(SHMEM_TEAM_WORLD) == 0);
#endif
#ifdef WITH_MPI
    int sum = 0;
    if (argc == 1)
        MPI_Init(&argc, &argv);
    MPI_Allreduce(&me, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == pes * (pes - 1) / 2 && shmem_long_g(&word, next) == next);
#endif
    shmem_finalize();
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    printf("hello from PE %d of %d\n", me, pes);
    return 0;
}
