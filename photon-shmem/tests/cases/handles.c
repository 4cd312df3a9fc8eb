/* The heap, teams and contexts, and threads that use them all. */
#include "cases.h"

#include <pthread.h>

void heap(void)
{
    CHECK(!shmem_malloc(0) && !shmem_calloc(0, 8) && !shmem_align(64, 0) && !shmem_realloc(NULL, 0));
    CHECK(!shmem_malloc(SIZE_MAX) && !shmem_malloc((size_t)1 << 50) && !shmem_calloc(SIZE_MAX / 2, 4) && !shmem_align(24, 8));
    shmem_free(NULL);

    char *first = shmem_malloc(1000), *aligned = shmem_align(1 << 20, 10);
    char *hinted = shmem_malloc_with_hints(3000, SHMEM_MALLOC_ATOMICS_REMOTE | SHMEM_MALLOC_SIGNAL_REMOTE);
    CHECK((uintptr_t)aligned % (1 << 20) == 0 && (uintptr_t)hinted % 16 == 0);
    memset(first, 1, 1000);
    shmem_char_p(aligned + 9, me, next);
    shmem_char_p(hinted + 2999, me, next);
    CHECK(!shmem_realloc(first, (size_t)1 << 50));
    char *moved = shmem_realloc(first, 3 << 20);
    CHECK(moved && moved != first && moved[999] == 1 && aligned[9] == previous && hinted[2999] == previous);
    shmem_char_p(moved + (3 << 20) - 1, me, next);
    CHECK(shmem_realloc(moved, 4 << 20) == moved && moved[(3 << 20) - 1] == previous);
    char *zeros = shmem_calloc(10, 100);
    CHECK(zeros == first && !zeros[0] && !zeros[999] && !shmem_realloc(moved, 0));
    shmem_free(zeros), shmem_free(aligned), shmem_free(hinted);

    char *old = shrealloc(shmalloc(8), 80), *other = shmemalign(256, 8);
    CHECK(old == first && (uintptr_t)other % 256 == 0 && _my_pe() == me && _num_pes() == pes);
    shfree(old), shfree(other);
}

void teams(void)
{
    shmem_team_t team, inner, row, column;
    shmem_team_config_t config = {.num_contexts = 3}, found = {-1};
    CHECK(shmem_pe_accessible(pes - 1) && !shmem_pe_accessible(pes) && !shmem_pe_accessible(-1));
    CHECK(shmem_team_my_pe(SHMEM_TEAM_INVALID) == -1 && shmem_team_n_pes(SHMEM_TEAM_INVALID) == -1);
    CHECK(shmem_team_my_pe(backwards) == pes - 1 - me && shmem_team_translate_pe(backwards, 0, SHMEM_TEAM_WORLD) == pes - 1);
    CHECK(shmem_team_translate_pe(backwards, pes, SHMEM_TEAM_WORLD) == -1);
    CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, 0, SHMEM_TEAM_INVALID) == -1);

    const int wrong[][3] = {{-1, 1, 1}, {pes, 1, 1}, {0, 1, 0}, {0, 1, pes + 1}, {0, 0, 2}, {0, -1, 2}, {0, 1 << 30, 1 << 30}};
    for (size_t i = 0; i < COUNT(wrong); i++) {
        team = SHMEM_TEAM_WORLD;
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, wrong[i][0], wrong[i][1], wrong[i][2], NULL, 0, &team) && !team);
    }
    CHECK(shmem_team_split_strided(SHMEM_TEAM_INVALID, 0, 1, 1, NULL, 0, &team) && team == SHMEM_TEAM_INVALID);
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 0, NULL, 0, &row, NULL, 0, &column) && !row && !column);

    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 2, (pes + 1) / 2, &config, SHMEM_TEAM_NUM_CONTEXTS, &team) == 0);
    CHECK(shmem_team_my_pe(team) == (me % 2 ? -1 : me / 2));
    CHECK(me % 2 ? shmem_team_get_config(team, SHMEM_TEAM_NUM_CONTEXTS, &found) != 0
                 : shmem_team_get_config(team, SHMEM_TEAM_NUM_CONTEXTS, &found) == 0 && found.num_contexts == 3);
    CHECK(!!shmem_team_split_strided(team, (pes - 1) / 2, 0, 1, NULL, 0, &inner) == me % 2);
    CHECK(shmem_team_n_pes(inner) == (me == (pes - 1) / 2 * 2 ? 1 : -1));
    shmem_team_destroy(team), shmem_team_destroy(inner);

    for (int width = 1; width <= pes + 1; width++) {
        CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, width, NULL, 0, &row, NULL, 0, &column) == 0);
        const int x = me % width, y = me / width;
        CHECK(shmem_team_my_pe(row) == x && shmem_team_n_pes(row) == (pes - y * width < width ? pes - y * width : width));
        CHECK(shmem_team_my_pe(column) == y && shmem_team_n_pes(column) == (pes - x + width - 1) / width);
        shmem_team_destroy(row), shmem_team_destroy(column);
    }
}

void contexts(void)
{
    static int count;
    static shmem_ctx_t many[300], initial = SHMEM_CTX_DEFAULT;
    const shmem_ctx_session_config_t session = {.total_ops = 1};
    shmem_team_t team;
    CHECK(shmem_ctx_get_team(initial, &team) == 0 && team == SHMEM_TEAM_WORLD);
    CHECK(shmem_ctx_get_team(ctx, &team) == 0 && team == backwards);
    CHECK(shmem_ctx_get_team(SHMEM_CTX_INVALID, &team) != 0 && team == SHMEM_TEAM_INVALID);
    CHECK(shmem_team_create_ctx(SHMEM_TEAM_INVALID, 0, &initial) != 0 && initial == SHMEM_CTX_INVALID);
    shmem_ctx_quiet(initial), shmem_ctx_fence(initial), shmem_ctx_pe_quiet(initial, &next, 1), shmem_ctx_destroy(initial);
    for (size_t i = 0; i < COUNT(many); i++) {
        CHECK(shmem_ctx_create(i % 2 ? SHMEM_CTX_PRIVATE | SHMEM_CTX_NOSTORE : SHMEM_CTX_SERIALIZED, &many[i]) == 0);
        shmem_ctx_session_start(many[i], SHMEM_CTX_SESSION_BATCH, &session, SHMEM_CTX_SESSION_TOTAL_OPS);
        shmem_ctx_int_atomic_inc(many[i], &count, next);
        shmem_ctx_session_stop(many[i]);
    }
    /* Destroying them completes their operations. */
    for (size_t i = 0; i < COUNT(many); i++)
        shmem_ctx_destroy(many[i]);
    shmem_sync_all();
    CHECK(count == COUNT(many));
}

enum { THREADS = 3, TURNS = 20 };

static struct lane {
    shmem_team_t team;
    long ball, in, out[2], sync[SHMEM_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
} lanes[THREADS];
static long lock, guarded;

/* All threads are in collectives of the same PEs at once, and in waits that only other threads' progress ends. */
static void *run_lane(void *argument)
{
    struct lane *lane = argument;
    shmem_ctx_t own;
    shmem_team_t inner;
    CHECK(shmem_team_create_ctx(lane->team, SHMEM_CTX_PRIVATE, &own) == 0);
    CHECK(shmem_team_split_strided(lane->team, 0, 1, pes, NULL, 0, &inner) == 0);
    for (long turn = 1, before; turn <= TURNS; turn++) {
        shmem_ctx_long_atomic_fetch_inc_nbi(own, &before, &lane->ball, next);
        shmem_ctx_quiet(own);
        shmem_long_wait_until(&lane->ball, SHMEM_CMP_GE, turn);
        lane->in = turn * (lane - lanes + 1);
        shmem_long_sum_reduce(turn % 2 ? lane->team : inner, &lane->out[0], &lane->in, 1);
        shmem_long_sum_to_all(&lane->out[1], &lane->in, 1, 0, 0, pes, lane->work, lane->sync);
        CHECK(before == turn - 1 && lane->out[0] == pes * lane->in && lane->out[1] == pes * lane->in);
    }
    shmem_set_lock(&lock);
    shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
    shmem_clear_lock(&lock);
    shmem_ctx_destroy(own);
    shmem_team_destroy(inner);
    return NULL;
}

void threads(void)
{
    pthread_t started[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &lanes[i].team) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&started[i], NULL, run_lane, &lanes[(i + me) % THREADS]) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(started[i], NULL);
    meet();
    CHECK(me || guarded == THREADS * pes);
}
