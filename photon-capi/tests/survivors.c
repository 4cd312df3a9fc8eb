/* On 4 ranks, of which rank 1 is killed. The others go on in a group of their own. */
#include "support.h"

#include <signal.h>

enum { VICTIM = 1, SURVIVORS = 3 };

static int sum_ranks(photon_coll_comm group, int *sum)
{
    struct photon_collective_t call = {
        PHOTON_COLLECTIVE_ALLREDUCE, group, 0, &(int){SELF}, sum, 1, PHOTON_INT32, PHOTON_COLL_OP_SUM};
    return photon_collective_run(0, &call);
}

static void expect_failure(photon_coll_comm group, photon_cause cause)
{
    int sum;
    CHECK(sum_ranks(group, &sum) == PHOTON_ERROR && photon_last_failure(NULL, NULL, NULL) == cause);
}

/* Gives a group that works in place of one that has failed. */
static photon_coll_comm renew(photon_coll_comm group)
{
    int members[4], count, sum;
    photon_coll_comm survivors;
    OK(photon_shrink(0, group, &survivors));
    OK(photon_collective_comm_free(group));
    OK(photon_group_members(survivors, members, &count));
    CHECK(count == SURVIVORS && members[0] == 0 && members[1] == 2 && members[2] == 3);
    OK(sum_ranks(survivors, &sum));
    CHECK(sum == 5);
    OK(photon_agree(0, survivors, &(uint64_t){1}, NULL, &count));
    CHECK(count == 0);
    return survivors;
}

static void swap_keys_and_put(photon_coll_comm group)
{
    static const int members[] = {0, 2, 3};
    static uint64_t word;
    uint64_t rank = SELF;
    int place = SELF - (SELF > VICTIM), next = (place + 1) % SURVIVORS;
    int previous = members[(place + SURVIVORS - 1) % SURVIVORS];
    OK(photon_register_buffer(&word, 8));
    buffer own = describe(&word, 8), from = {.addr = (uintptr_t)&rank}, all[SURVIVORS];
    REFUSED(photon_group_exchange(0, group, NULL, all, sizeof own), "mine");
    OK(photon_group_exchange(0, group, &own, all, sizeof own));
    OK(photon_put_with_completion(members[next], 8, &from, &all[next], id(0), id(7), NO_LCE));
    expect(LEDGER, 7, previous);
    CHECK(word == (uint64_t)previous);
}

int main(void)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    OK(photon_init(&config));
    CHECK(RANKS == 4);
    barrier();
    OK(photon_exchange(NULL, NULL, 0));
    if (SELF == VICTIM)
        raise(SIGKILL);
    expect_failure(NULL, PHOTON_CAUSE_PEER_LOST);
    SAYS("rank 1");

    uint64_t value = 0xff & ~(1u << SELF), collectives;
    int lost[4], count;
    photon_peer_state state;
    REFUSED(photon_agree(0, NULL, NULL, lost, &count), "value");
    REFUSED(photon_shrink(0, NULL, NULL), "survivors");
    OK(photon_agree(0, NULL, &value, lost, &count));
    CHECK(value == 0xf2 && count == 1 && lost[0] == VICTIM);
    OK(photon_get_peer_state(0, VICTIM, &state));
    CHECK(state == PHOTON_PEER_LOST);
    photon_coll_comm group = renew(NULL), revoked = group;
    swap_keys_and_put(group);
    OK(photon_agree(0, group, &value, NULL, NULL));

    if (SELF == 0)
        OK(photon_revoke(0, group));
    expect_failure(group, PHOTON_CAUSE_REVOKED);
    group = renew(group);
    REFUSED(photon_agree(0, revoked, &value, NULL, NULL), "no group");
    REFUSED(photon_revoke(0, revoked), "no group");
    REFUSED(photon_group_members(revoked, NULL, &count), "no group");

    /* Only rank 0 enters this one. */
    if (SELF == 0) {
        OK(photon_set_time_limit(0, 20000));
        expect_failure(group, PHOTON_CAUSE_TIMEOUT);
        OK(photon_set_time_limit(0, -1));
    }
    OK(photon_collective_comm_free(renew(group)));

    OK(photon_get_counter(0, PHOTON_ANY_SOURCE, "collectives", &collectives));
    CHECK(collectives >= 5);
    OK(photon_finalize());
    puts("passed");
    return 0;
}
