/* The collectives that move blocks, in place too, and reductions beyond plain numbers. */
#include "cases.h"

#define KIND(name) PHOTON_COLLECTIVE_##name
#define IS(name) (kind == KIND(name))

enum { LONG = 5000, ROOM = MOST_RANKS * (LONG + 3), UNTOUCHED = -1 };
enum form { APART, WITH_OFFSETS, IN_PLACE };

static int32_t value(int from, int to, uint64_t index)
{
    return (int32_t)(index * 1000 + from * 20 + to);
}

static void store(int32_t *values, uint64_t count, int from, int to)
{
    for (uint64_t i = 0; i < count; i++)
        values[i] = value(from, to, i);
}

/* The sum of what the ranks below `end` have for `to`. */
static void store_sum(int32_t *values, uint64_t count, int end, int to)
{
    for (uint64_t i = 0; i < count; i++) {
        values[i] = 0;
        for (int from = 0; from < end; from++)
            values[i] += value(from, to, i);
    }
}

/* It is the same in both directions, as an alltoallv in place needs. */
static uint64_t length(int kind, uint64_t count, int from, int to)
{
    int turn = IS(GATHERV) || IS(ALLGATHERV) ? from : IS(ALLTOALLV) ? from + to : to;
    return kind < KIND(GATHERV) ? count : turn % 3 == 1 ? 0 : count + turn % 3;
}

static void run(const struct photon_collective_t *call,
                const struct photon_collective_extras_t *extras, int posted)
{
    if (!posted) {
        OK(photon_collective_run_with(0, call, extras));
        return;
    }
    OK(photon_collective_post_with(0, call, extras, 9));
    CHECK(next_event(0, EVQ, PHOTON_EVENT_KIND_COLLECTIVE).id.u64 == 9);
}

static void check_kind(int kind, uint64_t count, enum form form, int posted)
{
    static int32_t in[ROOM], out[ROOM], wanted[ROOM];
    int root = count == LONG ? 0 : RANKS - 1, room = RANKS * (count + 3);
    int gathers = IS(GATHER) || IS(GATHERV) || IS(ALLGATHER) || IS(ALLGATHERV);
    int scatters = IS(SCATTER) || IS(SCATTERV), exchanges = IS(ALLTOALL) || IS(ALLTOALLV);
    int reduces = IS(REDUCE_SCATTER) || IS(REDUCE_SCATTERV);
    int has_all = exchanges || (gathers && (SELF == root || IS(ALLGATHER) || IS(ALLGATHERV)));
    int spread = form != APART && kind >= KIND(GATHERV) && !reduces;
    uint64_t counts[2][MOST_RANKS], offsets[2][MOST_RANKS], ends[2] = {0, 0};
    for (int i = 0; i < room; i++)
        in[i] = out[i] = wanted[i] = UNTOUCHED;
    /* Blocks with offsets lie in reverse order, with gaps. */
    for (int rank = 0; rank < RANKS; rank++) {
        for (int side = 0; side < 2; side++) {
            counts[side][rank] = length(kind, count, side ? rank : SELF, side ? SELF : rank);
            offsets[side][rank] = spread ? (RANKS - 1 - rank) * (count + 3) + 1 : ends[side];
            ends[side] += counts[side][rank];
        }
    }
    uint64_t own = counts[0][SELF];
    struct photon_collective_t call = {
        kind, NULL, root, in, out, own, PHOTON_INT32, PHOTON_COLL_OP_SUM};
    struct photon_collective_extras_t extras = {
        counts[0], spread ? offsets[0] : NULL, counts[1], spread ? offsets[1] : NULL, NULL};

    int32_t *input = in;
    if (form == IN_PLACE && gathers && has_all) {
        input = out + offsets[1][SELF];
        call.in = kind >= KIND(GATHERV) ? NULL : input;
    } else if (form == IN_PLACE && !gathers && (!scatters || SELF == root)) {
        input = out, call.in = NULL;
        if (IS(ALLTOALLV))
            extras.in_counts = extras.in_offsets = NULL;
        if (scatters && posted == (count == LONG))
            call.in = out, call.out = NULL;
    }
    if (gathers || IS(EXCLUSIVE_SCAN))
        store(input, own, SELF, 0);
    else
        for (int to = 0; to < RANKS; to++)
            store(input + offsets[0][to], counts[0][to], SELF, to);

    memcpy(wanted, out, room * sizeof *out);
    for (int from = 0; has_all && from < RANKS; from++)
        store(wanted + offsets[1][from], counts[1][from], from, gathers ? 0 : SELF);
    if (scatters && input == in)
        store(wanted, own, root, SELF);
    if (reduces)
        store_sum(wanted, own, RANKS, SELF);
    if (IS(EXCLUSIVE_SCAN) && SELF)
        store_sum(wanted, own, SELF, 0);

    run(&call, kind >= KIND(GATHERV) ? &extras : NULL, posted);
    uint64_t defined = reduces && form == IN_PLACE ? own : (uint64_t)room;
    int same = !memcmp(out, wanted, defined * sizeof *out);
    if (!same)
        fprintf(stderr, "kind %d, count %d, form %d, posted %d\n", kind, (int)count, form, posted);
    CHECK(same);
}

void block_collectives_run_in_every_form(void)
{
    for (int kind = KIND(GATHER); kind <= KIND(REDUCE_SCATTERV); kind++) {
        for (int form = APART; form <= IN_PLACE; form++) {
            for (int posted = 0; posted < 2; posted++) {
                check_kind(kind, 2, form, posted);
                check_kind(kind, LONG, form, posted);
            }
        }
    }
}

void a_posted_scatter_leaves_its_input_alone(void)
{
    int32_t in[MOST_RANKS], out = 0, entered[MOST_RANKS];
    store(in, RANKS, 1, 2);
    struct photon_collective_t call = {
        KIND(SCATTER), NULL, 0, in, SELF ? &out : NULL, 1, PHOTON_INT32, PHOTON_COLL_OP_SUM};
    if (!SELF)
        OK(photon_collective_post(0, &call, 1));
    in[0] = UNTOUCHED;
    OK(photon_exchange(&out, entered, sizeof out));
    if (SELF)
        OK(photon_collective_post(0, &call, 1));
    expect_local(1);
    CHECK(in[0] == UNTOUCHED && out == (SELF ? value(1, 2, SELF) : 0));
}

struct digits {
    uint32_t value, scale, count;
};

/* Writes the higher one's digits behind the lower one's. */
static void append(const void *lower, void *higher, uint64_t count, void *context)
{
    const struct digits *front = lower;
    struct digits *back = higher;
    CHECK(!strcmp(context, "context") && (uintptr_t)lower % 4 == 0 && (uintptr_t)higher % 4 == 0);
    for (uint64_t i = 0; i < count; i++) {
        back[i].value += front[i].value * back[i].scale;
        back[i].scale *= front[i].scale;
        back[i].count += front[i].count;
    }
}

void reductions_keep_locations_and_the_rank_order(void)
{
    static struct digits digits[LONG];
    for (int posted = 0; posted < 2; posted++) {
        for (int op = PHOTON_COLL_OP_MINLOC; op <= PHOTON_COLL_OP_MAXLOC; op++) {
            struct { double value; int64_t location; } wide[] = {{SELF, 10 + SELF}, {1, -SELF}};
            struct { int32_t value; int64_t location; } narrow = {-SELF, SELF};
            int winner = op == PHOTON_COLL_OP_MINLOC ? 0 : RANKS - 1;
            struct photon_collective_t call = {
                KIND(ALLREDUCE), NULL, 0, NULL, wide, 2, PHOTON_DOUBLE, op};
            run(&call, NULL, posted);
            CHECK(wide[0].value == winner && wide[0].location == 10 + winner);
            CHECK(wide[1].value == 1 && wide[1].location == 1 - RANKS);
            call.out = &narrow, call.count = 1, call.datatype = PHOTON_INT32;
            run(&call, NULL, posted);
            CHECK(narrow.location == RANKS - 1 - winner && narrow.value == -narrow.location);
        }

        struct photon_reduction_t reduction = {append, "context", sizeof *digits, 0};
        struct photon_collective_extras_t extras = {.reduction = &reduction};
        for (int count = 1; count <= LONG; count += LONG - 1) {
            for (int i = 0; i < count; i++)
                digits[i] = (struct digits){(SELF + i) % 10, 10, 1};
            struct photon_collective_t call = {
                .kind = KIND(ALLREDUCE), .out = digits, .count = count};
            run(&call, &extras, posted);
            for (int i = 0; i < count; i++) {
                uint32_t wanted = 0;
                for (int rank = 0; rank < RANKS; rank++)
                    wanted = wanted * 10 + (rank + i) % 10;
                CHECK(digits[i].value == wanted && digits[i].count == (uint32_t)RANKS);
            }
        }
    }
}

static void both_refuse(struct photon_collective_t call,
                        const struct photon_collective_extras_t *extras, const char *words)
{
    REFUSED(photon_collective_run_with(0, &call, extras), words);
    REFUSED(photon_collective_post_with(0, &call, extras, 1), words);
}

void wrong_blocks_and_reductions_are_refused(void)
{
    int32_t in[2 * MOST_RANKS] = {1}, out[2 * MOST_RANKS] = {0};
    uint64_t ones[MOST_RANKS], zeros[MOST_RANKS] = {0}, vast[MOST_RANKS] = {UINT64_MAX / 4 + 2};
    for (int rank = 0; rank < RANKS; rank++)
        ones[rank] = 1;
    struct photon_collective_t call = {
        KIND(ALLTOALLV), NULL, 0, in, out, 1, PHOTON_INT32, PHOTON_COLL_OP_SUM};
    typedef struct photon_collective_extras_t extras;
    REFUSED(photon_collective_run_with(0, NULL, NULL), "call");
    REFUSED(photon_collective_post_with(0, NULL, NULL, 1), "call");
    both_refuse(call, NULL, "in_counts");
    both_refuse(call, &(extras){.in_counts = ones}, "out_counts");
    both_refuse(call, &(extras){.in_counts = vast, .out_counts = ones}, "overflow");
    both_refuse(call, &(extras){ones, NULL, ones, vast, NULL}, "overflow");
    if (RANKS > 1)
        both_refuse(call, &(extras){ones, NULL, ones, zeros, NULL}, "overlap");
    call.kind = KIND(REDUCE_SCATTERV);
    both_refuse(call, &(extras){.in_counts = ones, .in_offsets = ones}, "gap");
    call.kind = KIND(REDUCE_SCATTERV) + 1;
    both_refuse(call, NULL, "kind");
    call.kind = KIND(ALLREDUCE);
    struct photon_reduction_t own = {NULL, NULL, 4, 0};
    both_refuse(call, &(extras){.reduction = &own}, "combine");
    own.combine = append;
    for (own.size = 0; own.size <= 2049; own.size += 2049)
        both_refuse(call, &(extras){.reduction = &own}, "2048");
    call.kind = KIND(ALLTOALL), call.out = NULL;
    both_refuse(call, NULL, "out");
    CHECK(!out[0]);

    if (RANKS > 1) {
        call.out = out, call.count = SELF ? 1 : 2;
        CHECK(photon_collective_run(0, &call) == PHOTON_ERROR);
        CHECK(photon_last_failure(NULL, NULL, NULL) == PHOTON_CAUSE_INVALID_ARGUMENT);
    }
}
