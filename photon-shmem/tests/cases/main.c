/* usage: cases [brief|threads]     Only with `threads` is the library started for several. */
#include "cases.h"

int me, pes, next, previous, form, brief;
shmem_team_t backwards;
shmem_ctx_t ctx;
void *room;
static _Alignas(64) char static_room[ROOM];

void meet(void)
{
    shmem_ctx_quiet(ctx);
    shmem_barrier_all();
}

void *cleared(size_t bytes)
{
    meet();
    memset(room, 0, bytes);
    meet();
    return room;
}

int main(int argc, char **argv)
{
    const int level = argc > 1 && !strcmp(argv[1], "threads") ? SHMEM_THREAD_MULTIPLE : SHMEM_THREAD_FUNNELED;
    int provided = -1, queried = -1;
    brief = argc > 1;
    CHECK(shmem_init_thread(level, &provided) == 0 && provided == level);
    shmem_query_thread(&queried);
    CHECK(queried == level);
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards) == 0);
    CHECK(shmem_team_create_ctx(backwards, 0, &ctx) == 0);

    heap();
    teams();
    contexts();
    void *rooms[] = {shmem_malloc(ROOM), static_room};
    for (form = 0; form < (brief ? 2 : 4); form++) {
        room = rooms[(form + form / 2) % 2];
        if (!brief || form == 1) {
            typed_transfers();
            typed_atomics();
            typed_collectives();
            typed_waits();
        }
        if (form < 2) {
            long_transfers();
            odd_sources();
            order();
            contended_atomics();
            locks();
            team_collectives();
            active_sets();
        }
    }
    if (level == SHMEM_THREAD_MULTIPLE)
        threads();
    shmem_finalize();
    printf("PE %d of %d passed\n", shmem_my_pe(), shmem_n_pes());
    return 0;
}
