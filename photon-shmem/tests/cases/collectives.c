#include "cases.h"

#include <complex.h>

static long sync[2][SHMEM_SYNC_SIZE];

/* On the world, or backwards. `own` is this PE's number there. */
#define ON_TEAM(name, routine, ...) \
    CHECK((form < 2 ? shmem_##name##_##routine(team, __VA_ARGS__) : shmem_##routine(team, __VA_ARGS__)) == 0)
#define BEGIN(type)                                                    \
    const shmem_team_t team = form % 2 ? backwards : SHMEM_TEAM_WORLD; \
    const int own = shmem_team_my_pe(team);                            \
    type *in = cleared(8192), *out = in + 64

#define MOVING(name, type)                                                                 \
    static void move_##name(void)                                                          \
    {                                                                                      \
        BEGIN(type);                                                                       \
        for (int i = 0; i < 2 * pes; i++)                                                  \
            in[i] = own + 3 * i;                                                           \
        ON_TEAM(name, broadcast, out, in, 2, pes - 1);                                     \
        CHECK(out[0] == (type)(pes - 1) && out[1] == (type)(pes + 2) && out[2] == 0);      \
        ON_TEAM(name, collect, out += 3, in, own % 2);                                     \
        ON_TEAM(name, fcollect, out + pes, in, 1);                                         \
        ON_TEAM(name, alltoall, out + 2 * pes, in, 1);                                     \
        ON_TEAM(name, alltoalls, out + 3 * pes, in, 3, 2, 1);                              \
        for (int pe = 0; pe < pes; pe++) {                                                 \
            CHECK(out[pe] == (type)(pe < pes / 2 ? 2 * pe + 1 : 0) && out[pes + pe] == (type)pe); \
            CHECK(out[2 * pes + pe] == (type)(pe + 3 * own) && out[3 * pes + 3 * pe] == (type)(pe + 6 * own)); \
        }                                                                                  \
    }
REAL_TYPES(MOVING)

/* Both the team's routine and the active set's give what a loop gives. */
#define REDUCE(name, type, op, value, step)                                                \
    for (int turn = 0; turn < 2; turn++) {                                                 \
        type wanted = 0, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];                              \
        for (int pe = 0; pe < pes; pe++) {                                                 \
            const type a = wanted, b = (type)(value);                                      \
            wanted = pe ? (type)(step) : b;                                                \
            in[1] = pe == own ? b : in[1];                                                 \
        }                                                                                  \
        if (turn)                                                                          \
            ON_TEAM(name, op##_reduce, out += 3, in, 2);                                   \
        else                                                                               \
            shmem_##name##_##op##_to_all(out += 3, in, 2, 0, 0, pes, work, sync[0]);       \
        CHECK(out[0] == 0 && out[1] == wanted && out[2] == 0);                             \
    }
#define BITWISE(name, type)                             \
    static void bits_##name(void)                       \
    {                                                   \
        BEGIN(type);                                    \
        REDUCE(name, type, and, ~(1 << pe % 3), a & b)  \
        REDUCE(name, type, or, pe + 8, a | b)           \
        REDUCE(name, type, xor, 5 * pe + 1, a ^ b)      \
    }
#define ORDERED(name, type)                             \
    static void order_##name(void)                      \
    {                                                   \
        BEGIN(type);                                    \
        REDUCE(name, type, min, 1 - pe, a < b ? a : b)  \
        REDUCE(name, type, max, 1 - pe, a > b ? a : b)  \
    }
#define ARITHMETIC(name, type, unit)                                    \
    static void add_##name(void)                                        \
    {                                                                   \
        BEGIN(type);                                                    \
        REDUCE(name, type, sum, unit * (pe - 2), a + b)                 \
        REDUCE(name, type, prod, unit * (pe % 3 ? -1 : 2), a * b)       \
        in[0] = unit, out[0] = out[1] = 9;                              \
        ON_TEAM(name, sum_inscan, out, in, 1);                          \
        ON_TEAM(name, sum_exscan, out + 1, in, 1);                      \
        CHECK(out[0] == (type)(unit * (own + 1)) && out[1] == (type)(unit * own)); \
    }
#define REAL(name, type) ARITHMETIC(name, type, 1)
#define COMPLEX(name, type) ARITHMETIC(name, type, (1 + I))
INTEGER_TYPES(BITWISE) REAL_TYPES(ORDERED) REAL_TYPES(REAL) COMPLEX_TYPES(COMPLEX)

void typed_collectives(void)
{
#define RUN_BITS(name, type) bits_##name();
#define RUN_REAL(name, type) move_##name(), order_##name(), add_##name();
    INTEGER_TYPES(RUN_BITS) REAL_TYPES(RUN_REAL)
    add_complexf(), add_complexd();
}

/* The team's collectives, or else those of the active set with the same PEs. */
struct members {
    shmem_team_t team;
    int start, log_stride, size, own;
};

#define SET m.start, m.log_stride, m.size, sync[m.log_stride]
#define EITHER(on_team, on_set) (m.team ? (void)(on_team) : (on_set), sync_with(m))

static void sync_with(struct members m) { m.team ? (void)shmem_sync(m.team) : shmem_sync(SET); }

static long value(int member, size_t index) { return 1000003L * member + index + 1; }

static void at_length(struct members m, size_t n)
{
    long *in = room, *out = in + ROOM / 16, work[1];
    const int root = n % m.size;
    for (size_t i = 0; i < 2 * n * m.size + m.size; i++)
        in[i] = value(m.own, i), out[i] = 0;
    sync_with(m);
#define EACH(condition) for (size_t i = 0; i < n; i++) CHECK(condition); sync_with(m)
#define EACH_OF_ALL(condition) for (int pe = 0; pe < m.size; pe++) for (size_t i = 0; i < n; i++) CHECK(condition); sync_with(m)
    EITHER(shmem_broadcastmem(m.team, out, in, 8 * n, root), shmem_broadcast64(out, in, n, root, SET));
    EACH(out[i] == (m.team || m.own != root ? value(root, i) : 0) && out[n] == 0);
    EITHER(shmem_fcollectmem(m.team, out, in, 8 * n), shmem_fcollect32(out, in, 2 * n, SET));
    EACH_OF_ALL(out[pe * n + i] == value(pe, i));
    /* Even members give n elements, and odd ones one. */
    EITHER(shmem_collectmem(m.team, out, in, m.own % 2 ? 8 : 8 * n), shmem_collect64(out, in, m.own % 2 ? 1 : n, SET));
    EACH_OF_ALL(out[(pe + 1) / 2 * n + pe / 2 + (pe % 2 ? 0 : i)] == value(pe, pe % 2 ? 0 : i));
    EITHER(shmem_alltoallmem(m.team, out, in, 8 * n), shmem_alltoall64(out, in, n, SET));
    EACH_OF_ALL(out[pe * n + i] == value(pe, m.own * n + i));
    EITHER(shmem_long_alltoalls(m.team, out, in, 1, 2, n), shmem_alltoalls64(out, in, 1, 2, n, SET));
    EACH_OF_ALL(out[pe * n + i] == value(pe, 2 * (m.own * n + i)));

#define SUM(count) (1000003L * (count) * ((count) - 1) / 2 + (count) * (long)(i + 1))
    for (int in_place = 0; in_place < 2; in_place++) {
        for (int kind = 0; kind < (m.team ? 3 : 1); kind++) {
            long *from = in_place ? memcpy(out, in, 8 * n) : in;
            if (kind == 0)
                EITHER(shmem_long_sum_reduce(m.team, out, from, n), shmem_long_sum_to_all(out, from, n, m.start, m.log_stride, m.size, work, sync[0]));
            else
                (kind == 1 ? shmem_long_sum_inscan : shmem_long_sum_exscan)(m.team, out, from, n);
            EACH(out[i] == SUM(kind == 0 ? m.size : kind == 1 ? m.own + 1 : m.own));
        }
    }
    /* A source that is not symmetric is taken too. */
    long *plain = memcpy(malloc(8 * n + 1), in, 8 * n);
    EITHER(shmem_long_max_reduce(m.team, out, plain, n), shmem_long_max_to_all(out, plain, n, m.start, m.log_stride, m.size, work, sync[0]));
    EACH(out[i] == value(m.size - 1, i));
    free(plain);
}

static void at_all_lengths(struct members m)
{
    const size_t lengths[] = {1, 63, 0, 62, 9001};
    for (size_t i = 0; i < (brief ? 2 : COUNT(lengths)); i++)
        at_length(m, lengths[i]);
}

static void on_team(shmem_team_t team)
{
    meet();
    if (team != SHMEM_TEAM_INVALID)
        at_all_lengths((struct members){.team = team, .size = shmem_team_n_pes(team), .own = shmem_team_my_pe(team)});
}

void team_collectives(void)
{
    shmem_team_t row, column, many[70];
    on_team(SHMEM_TEAM_WORLD), on_team(SHMEM_TEAM_SHARED), on_team(backwards);
    CHECK(shmem_team_split_2d(backwards, 3, NULL, 0, &row, NULL, 0, &column) == 0);
    on_team(row), on_team(column);
    shmem_team_destroy(row), shmem_team_destroy(column);
    /* More teams than the board has lanes. */
    for (size_t i = 0; !brief && i < COUNT(many); i++)
        CHECK(shmem_team_split_strided(backwards, 0, 1, pes, NULL, 0, &many[i]) == 0);
    for (size_t i = COUNT(many); !brief && i--; shmem_team_destroy(many[i]))
        if (i % 69 == 0)
            on_team(many[i]);
}

void active_sets(void)
{
    meet();
    at_all_lengths((struct members){.size = pes, .own = me});
    /* The even PEs and the odd ones side by side, and then all but the first, while that one is elsewhere. */
    at_all_lengths((struct members){.start = me % 2, .log_stride = 1, .size = (pes + 1 - me % 2) / 2, .own = me / 2});
    meet();
    if (me > 0)
        at_length((struct members){.start = 1, .size = pes - 1, .own = me - 1}, 100);

    int *word = cleared(8192), *out = word + 1024;
    for (int turn = 1; turn <= 20; turn++) {
        shmem_int_p(word + turn, turn, next);
        shmem_barrier(0, 0, pes, sync[0]);
        CHECK(word[turn] == turn);
    }
    shmem_broadcast32(out, word + 1, 1, 0, 0, 0, pes, sync[0]);
    shmem_collect32(out + 1, word + 2, 1, 0, 0, pes, sync[1]);
    shmem_alltoall32(out + 1 + pes, word + 1, 1, 0, 0, pes, sync[0]);
    shmem_alltoalls32(out + 1 + 2 * pes, word + 1, 2, 1, 1, 0, 0, pes, sync[1]);
    shmem_fcollect64(out + 512, word + 2, 1, 0, 0, pes, sync[0]);
    CHECK(shmem_alltoallsmem(SHMEM_TEAM_WORLD, out + 256, word + 1, 4, 4, 1) == 0);
    CHECK(out[0] == (me > 0) && out[pes] == 2 && out[2 * pes] == me + 1 && out[4 * pes - 1] == me + 1);
    CHECK(out[512 + 2 * pes - 1] == 3 && out[256 + pes - 1] == me + 1);
    shmem_broadcast64(NULL, NULL, 0, 0, 0, 0, pes, sync[0]);
    shmem_collect64(NULL, NULL, 0, 0, 0, pes, sync[1]);
    shmem_alltoalls64(NULL, NULL, 1, 1, 0, 0, 0, pes, sync[0]);
    shmem_int_sum_to_all(NULL, NULL, 0, 0, 0, pes, out, sync[1]);
    shmem_sync_all();
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++)
        CHECK(sync[0][i] == SHMEM_SYNC_VALUE && sync[1][i] == SHMEM_SYNC_VALUE);
}
