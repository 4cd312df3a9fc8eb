/* An MPI program that moves its halos with Photon: heat spreads along a ring of cells. MPI starts
 * the job, carries the keys and adds up the heat, which has to be conserved. */
#include <mpi.h>
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 64, STEPS = 200, LEFT = 0, RIGHT = 1 };

/* A neighbour may be one step ahead, so there are halos for even steps and for odd ones. */
static struct {
    double halos[2][2];
    double cells[CELLS];
} field;

static void check(int result)
{
    if (result != PHOTON_OK) {
        fprintf(stderr, "%s\n", photon_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* The place of a member of `field` on the rank that `whole` describes. */
static struct photon_buffer_t place(struct photon_buffer_t whole, const double *member)
{
    whole.addr += (const char *)member - (const char *)&field;
    return whole;
}

static void exchange_halos(int step, int rank, int size, const struct photon_buffer_t *fields)
{
    static int arrived[2];
    for (int side = LEFT; side <= RIGHT; side++) {
        int neighbour = (rank + (side == LEFT ? size - 1 : 1)) % size;
        struct photon_buffer_t from = place(fields[rank], &field.cells[side * (CELLS - 1)]);
        struct photon_buffer_t to = place(fields[neighbour], &field.halos[step % 2][!side]);
        photon_cid id = {.u64 = step % 2};
        check(photon_put_with_completion(neighbour, sizeof(double), &from, &to, id, id, 0));
    }
    /* Two local ids free the edge cells, and two remote ones bring the halos. */
    while (arrived[step % 2] < 4) {
        int found, source;
        photon_cid id;
        check(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL,
                                      PHOTON_PROBE_ANY));
        if (found)
            arrived[id.u64]++;
    }
    arrived[step % 2] = 0;
}

static void spread(const double halos[2])
{
    double left = halos[LEFT];
    for (int i = 0; i < CELLS; i++) {
        double own = field.cells[i], right = i + 1 < CELLS ? field.cells[i + 1] : halos[RIGHT];
        field.cells[i] = (left + 2 * own + right) / 4;
        left = own;
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    /* For another communicator than the world, use PHOTON_EXCH_MPI and point `comm` at it. */
    struct photon_config_t config = {.meta_exch = PHOTON_EXCH_PMI};
    check(photon_init(&config));
    int rank = config.address, size = config.nproc;

    const struct photon_buffer_priv_t *key;
    check(photon_register_buffer(&field, sizeof field));
    check(photon_get_buffer_private(&field, sizeof field, &key));
    struct photon_buffer_t mine = {(uintptr_t)&field, sizeof field, *key};
    struct photon_buffer_t *fields = calloc(size, sizeof mine);
    MPI_Allgather(&mine, sizeof mine, MPI_BYTE, fields, sizeof mine, MPI_BYTE, MPI_COMM_WORLD);

    field.cells[0] = rank == 0 ? 1000 : 0;
    for (int step = 0; step < STEPS; step++) {
        exchange_halos(step, rank, size, fields);
        spread(field.halos[step % 2]);
    }

    double heat = 0, total;
    for (int i = 0; i < CELLS; i++)
        heat += field.cells[i];
    MPI_Allreduce(&heat, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d holds %.3f of %.3f\n", rank, heat, total);

    check(photon_finalize());
    free(fields);
    MPI_Finalize();
    return total > 999.999 && total < 1000.001 ? 0 : 1;
}
