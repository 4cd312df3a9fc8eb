/* Messages, posted events, the PGAS calls, endpoints, counters and attributes. */
#include "cases.h"

#include <pthread.h>
#include <unistd.h>

void messages_are_owned_and_bounded(void)
{
    enum { LONGEST = 1 << 20 };
    static unsigned char bytes[LONGEST + 1];
    static const uint64_t sizes[] = {0, 8, 5000, LONGEST - 5008};
    struct photon_event_t events[4];
    for (int i = 0; i < 4; i++) {
        fill(bytes, sizes[i], SELF + i);
        OK(photon_send_message(0, NEXT, bytes, sizes[i], i));
    }
    CHECK(photon_send_message(0, NEXT, bytes, LONGEST, 9) == PHOTON_ERROR_RESOURCE);
    REFUSED(photon_send_message(0, NEXT, bytes, LONGEST + 1, 9), "PHOTON_MAX_MESSAGE");
    OK(photon_put_with_completion(NEXT, 0, NULL, NULL, id(0), id(50), NO_LCE));
    barrier();

    /* The classic probe passes over the messages, and keeps them. */
    expect(LEDGER, 50, PREVIOUS);
    for (int i = 0; i < 4; i++)
        events[i] = next_event(0, LEDGER, PHOTON_EVENT_KIND_MESSAGE);
    for (int i = 0; i < 4; i++) {
        CHECK(events[i].peer == PREVIOUS && events[i].id.u64 == (uint64_t)i);
        CHECK(events[i].size == sizes[i] && is_filled(events[i].data, sizes[i], PREVIOUS + i));
        OK(photon_release_event(&events[i]));
    }
}

static void *post_later(void *words)
{
    usleep(20000);
    OK(photon_post_event(1, 42, words));
    return NULL;
}

void a_posted_event_wakes_a_waiter(void)
{
    uint64_t words[4] = {1, 2, 3, UINT64_MAX};
    struct photon_event_t event;
    for (int timeout = 0; timeout <= 2000; timeout += 2000) {
        OK(photon_wait_event(1, PHOTON_PROBE_ANY, timeout, &event));
        CHECK(event.kind == PHOTON_EVENT_KIND_NONE);
    }
    pthread_t poster;
    CHECK(!pthread_create(&poster, NULL, post_later, words));
    event = next_event(1, EVQ, PHOTON_EVENT_KIND_POSTED);
    CHECK(event.id.u64 == 42 && !memcmp(event.words, words, sizeof words));
    CHECK(!pthread_join(poster, NULL));
}

void parts_share_one_completion(void)
{
    struct window w = open_window(400 * 8, 0);
    for (int i = 0; i < 100; i++)
        w.words[i] = SELF * 100 + i + 1;
    struct photon_stride_t spread = {.count = 10, .size = 8, .local = 8, .remote = 80};
    buffer column = at(w.next, 100 * 8), row = at(w.own, 200 * 8);
    OK(photon_put_strided(0, NEXT, &spread, &w.own, &column, id(1), id(2), 0));
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    for (int i = 0; i < 100; i++)
        CHECK(w.words[100 + i] == (i % 10 ? 0u : PREVIOUS * 100u + i / 10 + 1));
    barrier();
    OK(photon_get_strided(0, NEXT, &spread, &row, &column, id(3), id(0), NO_RCE));
    expect_local(3);
    CHECK(!memcmp(w.words + 200, w.words, 80));

    buffer here[] = {at(w.own, 16), w.own}, there[] = {at(w.next, 300 * 8), at(w.next, 301 * 8)};
    here[0].size = 8, here[1].size = 16;
    OK(photon_put_vectored(0, NEXT, 2, here, there, id(4), id(5), 0));
    expect_local(4);
    expect(LEDGER, 5, PREVIOUS);
    CHECK(w.words[300] == PREVIOUS * 100u + 3 && w.words[302] == PREVIOUS * 100u + 2);
    barrier();
    here[0].addr += 310 * 8, here[1].addr += 310 * 8;
    OK(photon_get_vectored(0, NEXT, 2, here, there, id(6), id(0), NO_RCE));
    expect_local(6);
    CHECK(!memcmp(w.words + 310, w.words, 24));
    close_window(&w);
}

void signals_fences_and_flushes_order_puts(void)
{
    enum { SIZE = 50000, OUT = 64, IN = 1 << 16 };
    struct window w = open_window(2 << 16, 0);
    buffer from = at(w.own, OUT), to = at(w.next, IN);
    uint64_t seen;
    REFUSED(photon_wait_until(0, w.words + 1, PHOTON_CMP_NE, 0, 1000, &seen), "still 0");
    CHECK(photon_last_failure(NULL, NULL, NULL) == PHOTON_CAUSE_TIMEOUT);

    for (int way = 1; way <= 3; way++) {
        fill(w.bytes + OUT, SIZE, SELF + way);
        int quiet = NO_LCE | NO_RCE;
        if (way == 1) {
            OK(photon_put_with_signal(0, NEXT, SIZE, &from, &to, &w.next, PHOTON_WORD_ADD, 1, id(0),
                                      id(0), quiet));
        } else {
            OK(photon_put_with_completion(NEXT, SIZE, &from, &to, id(0), id(0), quiet));
            OK(way == 2 ? photon_fence(0, NEXT) : photon_flush(0, NEXT));
            OK(photon_fetch_op(0, NEXT, NULL, &w.next, PHOTON_WORD_SWAP, way, id(0), id(0), quiet));
        }
        OK(photon_wait_until(0, w.words, PHOTON_CMP_GE, way, -1, &seen));
        CHECK(seen == (uint64_t)way && is_filled(w.bytes + IN, SIZE, PREVIOUS + way));
        retire();
        barrier();
    }
    close_window(&w);
}

static uint64_t counter(int endpoint, int proc, const char *name)
{
    uint64_t value;
    OK(photon_get_counter(endpoint, proc, name, &value));
    return value;
}

void endpoints_keep_their_traffic_apart(void)
{
    struct window w = open_window(64, 1);
    buffer to = at(w.next, 8), back = at(w.own, 32);
    uint64_t puts_of_first = counter(0, PHOTON_ANY_SOURCE, "puts");
    int found = 0, source;
    photon_cid cid;
    w.words[0] = 7 + SELF;
    CHECK(photon_endpoints() == 2);
    OK(photon_endpoint_put(1, NEXT, 8, &w.own, &to, id(0), id(1), NO_LCE));
    OK(photon_flush(1, NEXT));
    barrier();
    OK(photon_probe_completion(-1, &found, NULL, &cid, &source, NULL, PHOTON_PROBE_ANY));
    CHECK(!found);
    while (!found)
        OK(photon_endpoint_probe(1, -1, &found, NULL, &cid, &source, NULL, LEDGER));
    CHECK(cid.u64 == 1 && source == PREVIOUS && w.words[1] == 7u + PREVIOUS);
    OK(photon_endpoint_get(1, NEXT, 8, &back, &to, id(2), id(0), NO_RCE));
    CHECK(next_event(1, EVQ, PHOTON_EVENT_KIND_LOCAL).id.u64 == 2 && w.words[4] == 7u + SELF);

    CHECK(counter(1, NEXT, "puts") == 1 && counter(1, NEXT, "bytes_fetched") == 8);
    CHECK(counter(0, PHOTON_ANY_SOURCE, "puts") == puts_of_first);
    CHECK(!strcmp(photon_counter_name(0), "puts") && !photon_counter_name(1000));
    photon_peer_state state;
    OK(photon_get_peer_state(1, NEXT, &state));
    CHECK(state == PHOTON_PEER_ACTIVE);
    close_window(&w);
}

static void count_settable(void *count, const char *name, const char *value, int settable)
{
    if (!strcmp(name, "log_level"))
        *(int *)count += settable && !strcmp(value, "error");
}

void attributes_are_read_and_set(void)
{
    char value[32], *device;
    int count = 0;
    OK(photon_get_attribute("max_message", value, sizeof value));
    CHECK(!strcmp(value, "1048576"));
    REFUSED(photon_get_attribute("max_message", value, 7), "8 bytes");
    REFUSED(photon_get_attribute("colour", value, sizeof value), "max_message");
    REFUSED(photon_set_attribute("max_message", "1"), "fixed");
    OK(photon_set_attribute("log_level", "error"));
    OK(photon_list_attributes(count_settable, &count));
    CHECK(count == 1);
    OK(photon_set_attribute("log_level", "off"));
    OK(photon_get_dev_name(&device));
    CHECK(*device);
}
