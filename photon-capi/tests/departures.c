/* On 2 ranks, of which rank 1 puts and then goes without finalizing: by returning from main, or
 * with the argument `killed` by a signal. Rank 0 has to hear of both the put and the loss. */
#include "support.h"

#include <signal.h>

enum { PUTS = 100 };

static void leave(struct window *w, int killed)
{
    expect(LEDGER, 1, 0);
    for (uint64_t i = 0; i < PUTS; i++) {
        buffer from = {.addr = (uintptr_t)&i}, to = at(w->next, i * 8);
        OK(photon_put_with_completion(0, 8, &from, &to, id(0), id(i), NO_LCE));
    }
    if (killed) {
        OK(photon_flush(0, 0));
        raise(SIGKILL);
    }
}

static void stay(struct window *w)
{
    photon_rid offer, collective;
    OK(photon_post_recv_buffer_rdma(1, w->bytes, 8, 0, &offer));
    OK(photon_collective_init(PHOTON_COLL_IBARRIER, id(9), &collective, 0));
    OK(photon_collective_join(collective, NULL, NULL, 0, 0, NULL));
    OK(photon_put_with_completion(1, 0, NULL, NULL, id(0), id(1), NO_LCE));
    for (uint64_t i = 0; i < PUTS; i++) {
        expect(LEDGER, i, 1);
        CHECK(w->words[i] == i);
    }

    struct photon_event_t event = next_event(0, LEDGER, PHOTON_EVENT_KIND_PEER_LOST);
    CHECK(event.peer == 1 && event.cause == PHOTON_CAUSE_PEER_LOST && strstr(event.text, "rank 1"));
    OK(photon_release_event(&event));
    photon_peer_state state;
    OK(photon_get_peer_state(0, 1, &state));
    CHECK(state == PHOTON_PEER_LOST);

    int result = PHOTON_OK, found, source, peer;
    photon_cid cid;
    while (result == PHOTON_OK)
        result = photon_probe_completion(-1, &found, NULL, &cid, &source, NULL, EVQ);
    CHECK(photon_last_failure(&peer, NULL, &cid) == PHOTON_CAUSE_PEER_LOST);
    CHECK(result == PHOTON_ERROR && peer == 1 && cid.u64 == 9);
    REFUSED(photon_wait(offer), "rank 1");
    REFUSED(photon_wait_send_buffer_rdma(1, PHOTON_ANY_SIZE, 0, &offer), "rank 1");
    REFUSED(photon_put_with_completion(1, 8, &w->own, &w->next, id(1), id(2), 0), "rank 1");
    retire();
    OK(photon_finalize());
    puts("rank 0 of 2 passed");
}

int main(int argc, char **argv)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    OK(photon_init(&config));
    CHECK(RANKS == 2);
    struct window w = open_window(PUTS * 8, 0);
    if (SELF == 1)
        leave(&w, argc > 1 && !strcmp(argv[1], "killed"));
    else
        stay(&w);
    return 0;
}
