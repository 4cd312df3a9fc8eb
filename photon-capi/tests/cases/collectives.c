/* The classic collectives, and those of photon_ext.h. */
#include "cases.h"

void classic_collectives_end_in_a_local_id(void)
{
    photon_coll_op sum = PHOTON_COLL_OP_SUM, max = PHOTON_COLL_OP_MAX;
    photon_rid request;
    for (int kind = PHOTON_COLL_BARRIER; kind < PHOTON_COLL_MAXVAL; kind++) {
        int32_t in[] = {SELF + 1, -1}, out[] = {0, 0};
        int members = kind >= PHOTON_COLL_SCAN ? SELF + 1 : RANKS;
        OK(photon_collective_init(kind, id(kind), &request, 0));
        if (kind <= PHOTON_COLL_IBARRIER) {
            OK(photon_collective_join(request, NULL, NULL, 0, 0, NULL));
            members = 0;
        } else {
            REFUSED(photon_collective_join(request, in, out, 2, PHOTON_INT32, NULL), "op");
            REFUSED(photon_collective_join(request, in, out, -1, PHOTON_INT32, &sum), "overflow");
            OK(photon_collective_join(request, in, out, 2, PHOTON_INT32, &sum));
        }
        expect_local(kind);
        CHECK(out[0] == members * (members + 1) / 2 && out[1] == -members);
        REFUSED(photon_collective_join(request, NULL, NULL, 0, 0, NULL), "no collective");
    }

    int ends[] = {RANKS - 1, 0};
    double value = SELF + 0.5;
    if (SELF == ends[0] || SELF == ends[1]) {
        photon_cid name = {.data = "ends", .size = 5};
        OK(photon_collective_init_new_comm(ends, RANKS > 1 ? 2 : 1, RANKS, PHOTON_COLL_IALLREDUCE,
                                           name, &request, 0));
        OK(photon_collective_join(request, &value, &value, 1, PHOTON_DOUBLE, &max));
        struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_LOCAL);
        CHECK(event.id.size == 5 && !strcmp(event.id.data, "ends") && value == RANKS - 0.5);
        OK(photon_release_event(&event));
    }
}

/* What this rank's `out` holds at `index` afterwards, if each rank gave its rank plus 1. */
static int wanted(photon_collective_kind kind, int root, int index)
{
    int total = RANKS * (RANKS + 1) / 2;
    switch (kind) {
    case PHOTON_COLLECTIVE_BROADCAST: return index ? 0 : root + 1;
    case PHOTON_COLLECTIVE_REDUCE: return index || SELF != root ? 0 : total;
    case PHOTON_COLLECTIVE_ALLREDUCE: return index ? 0 : total;
    case PHOTON_COLLECTIVE_SCAN: return index ? 0 : (SELF + 1) * (SELF + 2) / 2;
    case PHOTON_COLLECTIVE_GATHER: return index < RANKS && SELF == root ? index + 1 : 0;
    case PHOTON_COLLECTIVE_ALLGATHER: return index < RANKS ? index + 1 : 0;
    default: return 0;
    }
}

void every_collective_runs_blocking_and_posted(void)
{
    for (int kind = PHOTON_COLLECTIVE_BARRIER; kind <= PHOTON_COLLECTIVE_ALLGATHER; kind++) {
        for (int form = 0; form < 3; form++) {
            uint16_t in = SELF + 1, out[MOST_RANKS + 1] = {0};
            struct photon_collective_t call = {
                kind, NULL, RANKS - 1, &in, out, 1, PHOTON_UINT16, PHOTON_COLL_OP_SUM};
            if (form == 0) {
                OK(photon_collective_run(1, &call));
            } else if (form == 1) {
                OK(photon_collective_post(1, &call, 60 + kind));
                in = 0;
                CHECK(next_event(1, EVQ, PHOTON_EVENT_KIND_COLLECTIVE).id.u64 == 60u + kind);
            } else {
                OK(photon_collective_post(0, &call, 70 + kind));
                expect_local(70 + kind);
            }
            for (int i = 0; i <= MOST_RANKS; i++)
                CHECK(out[i] == wanted(kind, call.root, i));
        }
    }

    uint8_t bits = 1 << SELF % 8;
    struct photon_collective_t call = {
        PHOTON_COLLECTIVE_ALLREDUCE, NULL, 0, NULL, &bits, 1, PHOTON_UINT8, PHOTON_COLL_OP_OR};
    OK(photon_collective_run(0, &call));
    CHECK(bits == (uint8_t)((1 << RANKS) - 1));
    if (RANKS > 1) {
        call.op = SELF ? PHOTON_COLL_OP_MIN : PHOTON_COLL_OP_MAX;
        OK(photon_collective_post(0, &call, 80));
        struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_FAILED);
        CHECK(event.id.u64 == 80 && event.cause == PHOTON_CAUSE_INVALID_ARGUMENT);
        OK(photon_release_event(&event));
    }
}

void a_group_leaves_the_others_alone(void)
{
    int members[MOST_RANKS], count = 0;
    float product = SELF + 2, wanted = 1;
    for (int rank = SELF % 2; rank < RANKS; rank += 2)
        members[count++] = rank, wanted *= rank + 2;
    struct photon_collective_t call = {
        PHOTON_COLLECTIVE_ALLREDUCE, NULL, 0, NULL, &product, 1, PHOTON_FLOAT, PHOTON_COLL_OP_PROD};
    OK(photon_collective_comm_create(members, count, RANKS, &call.group));
    OK(photon_collective_post(0, &call, 1));
    OK(photon_collective_comm_free(call.group));
    expect_local(1);
    CHECK(product == wanted);
}
