/* Offers, FINs, direct transfers and requests. */
#include "cases.h"

static struct photon_status_t test_until_done(photon_rid request, int wanted_type)
{
    struct photon_status_t status;
    int done = 0, type;
    while (!done)
        CHECK(photon_test(request, &done, &type, &status) == 0);
    CHECK(type == wanted_type && status.count == 1 && status.error == 0);
    return status;
}

static int is_freed(photon_rid request)
{
    struct photon_status_t status;
    int flag;
    return photon_test(request, &flag, NULL, &status) == 1 && flag == -1;
}

void offers_match_by_tag_and_end_with_a_fin(void)
{
    enum { SIZE = 100000 };
    struct window w = open_window(4 * SIZE, 0);
    unsigned char *out = w.bytes, *written = out + SIZE, *read = out + 2 * SIZE, stranger[8];
    photon_rid to_read, to_write, unused, taken, ended;
    struct photon_status_t status;
    int flag = 0, peer;
    fill(out, SIZE, SELF);
    OK(photon_put_with_completion(PREVIOUS, 0, NULL, NULL, id(0), id(77), NO_LCE));
    OK(photon_post_recv_buffer_rdma(PREVIOUS, read, 8, 5, &unused));
    OK(photon_post_recv_buffer_rdma(PREVIOUS, written, SIZE, 6, &to_write));
    OK(photon_post_send_buffer_rdma(PREVIOUS, out, SIZE, 0, &to_read));

    /* The later offer is taken first, and its FIN follows the data without a wait between. */
    OK(photon_wait_recv_buffer_rdma(NEXT, PHOTON_ANY_SIZE, 6, &taken));
    REFUSED(photon_post_os_put(taken, NEXT, out, SIZE, 6, 1), "do not fit");
    OK(photon_post_os_put(taken, NEXT, out, SIZE - 1, 6, 1));
    OK(photon_send_FIN(taken, NEXT, 0));
    status = test_until_done(to_write, 1);
    CHECK((int)status.src_addr.global.proc_id == PREVIOUS && status.tag == 6 && status.size == SIZE);
    CHECK(!written[0] && is_filled(written + 1, SIZE - 1, PREVIOUS));
    test_until_done(taken, 0);
    CHECK(is_freed(taken) && is_freed(to_write));

    while (!flag)
        OK(photon_probe_ledger(PHOTON_ANY_SOURCE, &flag, PHOTON_SEND_LEDGER, &status));
    CHECK((int)status.src_addr.global.proc_id == NEXT && status.tag == 0 && status.size == SIZE);
    OK(photon_wait_send_buffer_rdma(NEXT, SIZE, PHOTON_ANY_TAG, &taken));
    OK(photon_probe_ledger(NEXT, &flag, PHOTON_SEND_LEDGER, &status));
    CHECK(!flag);
    CHECK(photon_post_os_get(taken, NEXT, stranger, 8, 0, 0) == -1);
    CHECK(photon_post_os_get(taken, NEXT, read, SIZE, 0, 1) == -2);
    OK(photon_post_os_get(taken, NEXT, read, SIZE, 0, 0));
    OK(photon_wait(taken));
    CHECK(is_filled(read, SIZE, NEXT));
    OK(photon_send_FIN(taken, NEXT, 0));
    CHECK(is_freed(taken));
    OK(photon_wait_any_ledger(&peer, &ended));
    CHECK(peer == PREVIOUS && ended == to_read);
    barrier();

    /* The usual way to swap keys. */
    buffer theirs;
    OK(photon_wait_recv_buffer_rdma(NEXT, PHOTON_ANY_SIZE, 5, &taken));
    OK(photon_get_buffer_remote(taken, &theirs));
    CHECK(theirs.addr == w.next.addr + 2 * SIZE && theirs.size == 8);
    CHECK(!memcmp(&theirs.priv, &w.next.priv, sizeof theirs.priv));
    OK(photon_send_FIN(taken, NEXT, PHOTON_REQ_COMPLETED));
    OK(photon_wait(unused));

    expect(LEDGER, 77, NEXT);
    close_window(&w);
}

void an_announcement_finds_a_buffer_for_any_source(void)
{
    struct window w = open_window(16, 1);
    photon_rid announcement, offer, taken;
    for (int tag = 1; tag <= 2; tag++) {
        OK(photon_post_send_request_rdma(NEXT, 8, tag, &announcement));
        OK(photon_wait(announcement));
    }
    OK(photon_wait_send_request_rdma(2));
    OK(photon_post_recv_buffer_rdma(PHOTON_ANY_SOURCE, w.words, 8, 1, &offer));
    OK(photon_wait_recv_buffer_rdma(NEXT, 8, 1, &taken));
    w.words[1] = 100 + SELF;
    OK(photon_post_os_put(taken, NEXT, w.words + 1, 8, 1, 0));
    OK(photon_send_FIN(taken, NEXT, PHOTON_REQ_COMPLETED));
    OK(photon_wait(offer));
    CHECK(w.words[0] == 100u + PREVIOUS);
    retire();
    close_window(&w);
}

void direct_transfers_end_in_their_requests(void)
{
    struct window w = open_window(30000, 0);
    buffer first = at(w.next, 10000), second = at(w.next, 10010), outside = at(w.next, 29999);
    photonBuffer places[] = {&first, &second};
    void *from[] = {w.bytes, w.bytes + 10}, *to[] = {w.bytes + 20000, w.bytes + 20010};
    uint64_t sizes[] = {10, 5000};
    photon_rid request, ended;
    int peer, flag = 0, result = 0;

    fill(w.bytes, 5010, SELF);
    OK(photon_post_os_putv_direct(NEXT, from, sizes, places, 2, 0, &request));
    CHECK(test_until_done(request, 0).size == 5010);
    OK(photon_flush(0, NEXT));
    OK(photon_post_os_get_direct(NEXT, to[0], 5010, &first, 0, &request));
    OK(photon_wait_any(&peer, &ended));
    CHECK(peer == NEXT && ended == request && is_filled(to[0], 5010, SELF));

    fill(w.bytes, 5010, 99);
    OK(photon_post_os_put_direct(NEXT, w.bytes, 5010, &first, 0, &request));
    OK(photon_wait(request));
    OK(photon_flush(0, PHOTON_ANY_SOURCE));
    OK(photon_post_os_getv_direct(NEXT, to, sizes, places, 2, 0, &request));
    OK(photon_wait(request));
    CHECK(is_filled(to[0], 5010, 99));

    CHECK(photon_post_os_put_direct(NEXT, &peer, 4, &first, 0, &request) == -1);
    struct photon_status_t status;
    if (photon_post_os_put_direct(NEXT, w.bytes, 8, &outside, 0, &request) == PHOTON_OK)
        while (!result && !flag)
            result = photon_test(request, &flag, NULL, &status);
    CHECK(!flag && photon_last_failure(NULL, NULL, NULL) == PHOTON_CAUSE_OUT_OF_BOUNDS);
    close_window(&w);
}

void forty_thousand_offers_match_in_reverse(void)
{
    enum { OFFERS = 40000 };
    static photon_rid offers[OFFERS];
    struct window w = open_window(OFFERS, 0);
    for (int tag = 0; tag < OFFERS; tag++)
        OK(photon_post_send_buffer_rdma(NEXT, w.bytes + tag, 1, tag, &offers[tag]));
    for (int tag = OFFERS; tag--;) {
        photon_rid taken;
        buffer offered;
        OK(photon_wait_send_buffer_rdma(tag % 2 ? PREVIOUS : -1, tag % 3 ? 1 : -1, tag, &taken));
        OK(photon_get_buffer_remote(taken, &offered));
        CHECK(offered.addr == w.all[PREVIOUS].addr + tag);
        OK(photon_send_FIN(taken, PREVIOUS, PHOTON_REQ_COMPLETED));
    }
    for (int tag = 0; tag < OFFERS; tag++)
        OK(photon_wait(offers[tag]));
    close_window(&w);
}
