/* Requests that cannot be met get a quick error, and the library works on. */
#include "cases.h"

#include <photon_io.h>

static void absurd_memory(struct window *w)
{
    void *start;
    const struct photon_buffer_priv_t *key;
    CHECK(photon_alloc(UINT64_MAX, &start) == PHOTON_ERROR && !start);
    REFUSED(photon_alloc(8, NULL), "ptr");
    REFUSED(photon_free(w->bytes + 8), "photon_alloc");
    REFUSED(photon_register_buffer(NULL, 8), "cannot register");
    REFUSED(photon_register_buffer(w->bytes, UINT64_MAX), "cannot register");
    REFUSED(photon_register_buffer(w->bytes, 1ull << 46), "cannot register");
    REFUSED(photon_unregister_buffer(w->bytes, UINT64_MAX), "not registered");
    REFUSED(photon_get_buffer_private(w->bytes, UINT64_MAX, &key), "no registered region");
    REFUSED(photon_get_buffer_private(w->bytes, 8, NULL), "pptr");
    REFUSED(photon_exchange(w->bytes, w->bytes, UINT64_MAX), "at most");
}

static void absurd_transfers(struct window *w)
{
    int (*const posts[])(int, uint64_t, photonBuffer, photonBuffer, photon_cid, photon_cid, int) = {
        photon_put_with_completion, photon_get_with_completion};
    buffer nowhere = {0}, *own = &w->own, *next = &w->next;
    photon_cid hollow = {.data = NULL, .size = 4};
    for (int i = 0; i < 2; i++) {
        REFUSED(posts[i](-1, 8, own, next, id(1), id(2), 0), "no rank -1");
        REFUSED(posts[i](1000000, 0, NULL, NULL, id(1), id(2), 0), "no rank 1000000");
        REFUSED(posts[i](NEXT, UINT64_MAX, own, next, id(1), id(2), 0), "no registered region");
        REFUSED(posts[i](NEXT, 8, &nowhere, next, id(1), id(2), 0), "no registered region");
        REFUSED(posts[i](NEXT, 8, NULL, next, id(1), id(2), 0), "lbuf");
        REFUSED(posts[i](NEXT, 8, own, NULL, id(1), id(2), 0), "rbuf");
        REFUSED(posts[i](NEXT, 8, own, next, hollow, id(2), 0), "id.data");
    }
    struct photon_stride_t vast = {2, 8, UINT64_MAX, 8};
    REFUSED(photon_put_strided(0, NEXT, &vast, own, next, id(1), id(2), 0), "overflow");
    REFUSED(photon_get_vectored(0, NEXT, UINT64_MAX, own, next, id(1), id(2), 0), "parts");
    REFUSED(photon_endpoint_put(-1, NEXT, 8, own, next, id(1), id(2), 0), "no endpoint -1");
    REFUSED(photon_atomic(NEXT, NULL, next, PHOTON_INT64, PHOTON_ATOMIC_SUM, 1, 2, 0), "lbuf");
    REFUSED(photon_send_message(0, NEXT, own, UINT64_MAX, 1), "length");
    REFUSED(photon_send_message(0, -1, own, 8, 1), "no rank -1");
    REFUSED(photon_flush(0, 1000000), "no rank");
}

static void absurd_probes_and_requests(struct window *w)
{
    int flag, source, members[] = {0, -1};
    photon_cid cid;
    photon_rid request;
    photon_coll_comm group;
    REFUSED(photon_probe_completion(-1, NULL, NULL, &cid, &source, NULL, EVQ), "flag");
    REFUSED(photon_probe_completion(-2, &flag, NULL, &cid, &source, NULL, LEDGER), "no rank -2");
    REFUSED(photon_probe_completion(-1, &flag, NULL, &cid, &source, NULL, 0), "flags");
    REFUSED(photon_wait_event(0, EVQ, 0, NULL), "event");
    REFUSED(photon_wait(0), "no request");
    REFUSED(photon_send_FIN(UINT64_MAX, NEXT, 0), "no request");
    REFUSED(photon_post_send_buffer_rdma(-1, w->bytes, 8, 0, &request), "no rank -1");
    REFUSED(photon_wait_recv_buffer_rdma(1000000, 8, 0, &request), "no rank");
    REFUSED(photon_post_os_putv_direct(NEXT, NULL, NULL, NULL, -1, 0, &request), "parts");
    REFUSED(photon_collective_init(PHOTON_COLL_MAXVAL, id(1), &request, 0), "ctype");
    REFUSED(photon_collective_comm_create(members, 1000000, RANKS, &group), "1000000");
    REFUSED(photon_collective_comm_create(members + 1, 1, RANKS, &group), "no rank -1");
    REFUSED(photon_collective_run(0, NULL), "call");
    struct photon_collective_t call = {
        PHOTON_COLLECTIVE_BROADCAST, NULL, -1, NULL, w->bytes, 1, PHOTON_INT8, PHOTON_COLL_OP_SUM};
    REFUSED(photon_collective_run(0, &call), "no rank -1");
    call.root = 0, call.count = UINT64_MAX;
    REFUSED(photon_collective_post(0, &call, 1), "overflow");
}

/* A probe reports that the last post has failed. */
static void expect_failure(void)
{
    int result = PHOTON_OK, found, source;
    photon_cid cid;
    while (result == PHOTON_OK) {
        result = photon_probe_completion(-1, &found, NULL, &cid, &source, NULL, EVQ);
        CHECK(!found);
    }
    CHECK(result == PHOTON_ERROR);
}

void a_wild_address_names_the_real_region(void)
{
    struct window w = open_window(4096, 0);
    const uint64_t addresses[] = {0, 8, w.next.addr - 8, 1ull << 63, UINT64_MAX - 7};
    struct photon_stride_t stride = {2, 8, 8, 16};
    for (int i = 0; i < 5 * 5; i++) {
        buffer wild = w.next, own = w.own;
        wild.addr = addresses[i / 5], own.size = 16;
        if (i % 5 == 0)
            OK(photon_put_with_completion(NEXT, 16, &own, &wild, id(1), id(2), 0));
        else if (i % 5 == 1)
            OK(photon_get_with_completion(NEXT, 16, &own, &wild, id(1), id(2), 0));
        else if (i % 5 == 2)
            OK(photon_fetch_op(0, NEXT, &own, &wild, PHOTON_WORD_ADD, 1, id(1), id(2), 0));
        else if (i % 5 == 3)
            OK(photon_put_vectored(0, NEXT, 1, &own, &wild, id(1), id(2), 0));
        else
            OK(photon_get_strided(0, NEXT, &stride, &own, &wild, id(1), id(2), 0));
        expect_failure();
        SAYS("region of 4096 bytes");
    }
    close_window(&w);
}

void absurd_counts_are_refused(void)
{
    struct window w = open_window(4096, 1);
    const uint64_t absurd[] = {1ull << 43, 1ull << 59, 1ull << 61, 1ull << 63, UINT64_MAX};
    for (int i = 0; i < 5; i++) {
        uint64_t count = absurd[i], counts[MOST_RANKS];
        for (int rank = 0; rank < RANKS; rank++)
            counts[rank] = count;
        struct photon_collective_extras_t extras = {counts, NULL, counts, NULL, NULL};
        for (int kind = PHOTON_COLLECTIVE_BROADCAST; kind <= PHOTON_COLLECTIVE_REDUCE_SCATTERV; kind++) {
            struct photon_collective_t call = {
                kind, NULL, 0, w.bytes, w.bytes + 2048, count, PHOTON_UINT64, PHOTON_COLL_OP_SUM};
            REFUSED(photon_collective_run_with(0, &call, &extras), "memory");
            REFUSED(photon_collective_post_with(0, &call, &extras, 1), "memory");
        }
        photon_rid request;
        struct photon_stride_t stride = {count, 8, 8, 8};
        CHECK(photon_send_message(0, NEXT, w.bytes, count, 1) == PHOTON_ERROR);
        CHECK(photon_send_from(0, NEXT, count, &w.own, 1, 0, 2) == PHOTON_ERROR);
        CHECK(photon_accumulate(0, NEXT, count, PHOTON_UINT64, PHOTON_COLL_OP_SUM, &w.own, &w.next,
                                id(1), id(2), 0) == PHOTON_ERROR);
        CHECK(photon_put_with_signal(0, NEXT, count, &w.own, &w.next, &w.next, PHOTON_WORD_ADD, 1,
                                     id(1), id(2), 0) == PHOTON_ERROR);
        CHECK(photon_put_strided(0, NEXT, &stride, &w.own, &w.next, id(1), id(2), 0) == PHOTON_ERROR);
        CHECK(photon_post_send_buffer_rdma(NEXT, w.bytes, count, 0, &request) == PHOTON_ERROR);
        CHECK(photon_post_os_get_direct(NEXT, w.bytes, count, &w.next, 0, &request) == -1);
        if (i > 0)
            REFUSED(photon_receive_message(0, NEXT, NULL, w.bytes, count, 1), "length");
    }
    close_window(&w);
}

void absurd_requests_are_refused(void)
{
    struct window w = open_window(4096, 1);
    absurd_memory(&w);
    absurd_transfers(&w);
    absurd_probes_and_requests(&w);
    OK(photon_put_with_completion(NEXT, 8, &w.own, &w.next, id(1), id(2), 0));
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    close_window(&w);
}

void the_io_forwarder_is_refused(void)
{
    REFUSED(photon_io_init("file", 0, NULL, 1), "forwarder");
    REFUSED(photon_io_finalize(), "forwarder");
    OK(photon_cancel(1, PHOTON_SHUTDOWN));
}
