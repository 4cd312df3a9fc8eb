/* Blocking calls that meet the endpoint's time limit, and what works afterwards. */
#include "cases.h"

#define LATE(call, name)                                                      \
    do {                                                                      \
        REFUSED(call, name);                                                  \
        CHECK(photon_last_failure(NULL, NULL, NULL) == PHOTON_CAUSE_TIMEOUT); \
    } while (0)

void the_time_limit_ends_every_wait(void)
{
    struct window w = open_window(8, 0);
    struct photon_event_t event;
    photon_rid offer, other;
    int peer;
    OK(photon_post_send_buffer_rdma(NEXT, w.bytes, 8, 1, &offer));
    REFUSED(photon_set_time_limit(2, 0), "no endpoint 2");
    OK(photon_set_time_limit(0, 5000));
    LATE(photon_wait(offer), "photon_wait on");
    photon_last_failure(&peer, NULL, NULL);
    CHECK(peer == NEXT);
    LATE(photon_wait_any(&peer, &other), "photon_wait_any on");
    LATE(photon_wait_any_ledger(&peer, &other), "photon_wait_any_ledger");
    LATE(photon_wait_send_buffer_rdma(PREVIOUS, 8, 2, &other), "photon_wait_send_buffer_rdma");
    LATE(photon_wait_recv_buffer_rdma(-1, 8, 1, &other), "photon_wait_recv_buffer_rdma");
    LATE(photon_wait_send_request_rdma(1), "photon_wait_send_request_rdma");
    LATE(photon_post_recv_buffer_rdma(-1, w.bytes, 8, 1, &other), "photon_post_recv_buffer_rdma");
    LATE(photon_wait_event(0, EVQ, -1, &event), "photon_wait_event");
    LATE(photon_wait_until(0, w.words, PHOTON_CMP_EQ, 1, -1, NULL), "still 0");
    OK(photon_wait_event(0, EVQ, 10000, &event));
    CHECK(event.kind == PHOTON_EVENT_KIND_NONE);
    OK(photon_set_time_limit(0, -1));
    barrier();

    OK(photon_wait_send_buffer_rdma(PREVIOUS, 8, 1, &other));
    OK(photon_send_FIN(other, PREVIOUS, PHOTON_REQ_COMPLETED));
    OK(photon_wait(offer));
    close_window(&w);
}
