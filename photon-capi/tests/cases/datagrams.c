/* Datagrams and multicast. So few at a time are not lost on one host. */
#include <arpa/inet.h>
#include <sys/socket.h>

#include "cases.h"

static struct photon_status_t probed(photonAddr from)
{
    struct photon_status_t status;
    for (int flag = 0; !flag;)
        OK(photon_probe(from, &flag, &status));
    return status;
}

static void expect_none(photonAddr from)
{
    struct photon_status_t status;
    int flag = 1;
    OK(photon_probe(from, &flag, &status));
    CHECK(!flag);
}

void a_datagram_is_probed_and_then_received(void)
{
    static unsigned char out[4097], in[4097];
    uint64_t most = (uint64_t)photon_max_datagram();
    photon_addr own, all[MOST_RANKS], nobody = {.global = {0, (uint64_t)RANKS}};
    OK(photon_get_dev_addr(AF_INET, &own));
    CHECK(own.global.prefix == 0 && own.global.proc_id == (uint64_t)SELF);
    OK(photon_register_addr(&own, AF_INET6));
    OK(photon_exchange(&own, all, sizeof own));

    photon_rid request;
    struct photon_status_t status;
    int flag, type;
    fill(out, most, SELF);
    REFUSED(photon_send(&all[NEXT], out, most + 1, 0, &request), "at most");
    REFUSED(photon_send(&nobody, out, 1, 0, &request), "no rank");
    REFUSED(photon_send(NULL, out, 1, 0, &request), "`addr` is NULL");
    REFUSED(photon_send(&own, NULL, 1, 0, &request), "`ptr` is NULL");
    REFUSED(photon_probe(&nobody, &flag, &status), "no rank");
    REFUSED(photon_probe(NULL, &flag, NULL), "`status` is NULL");
    REFUSED(photon_get_dev_addr(AF_UNIX, &own), "af is");
    OK(photon_send(&all[NEXT], out, most, 0, &request));
    OK(photon_test(request, &flag, &type, &status));
    CHECK(flag == 1 && type == 2 && status.size == most);
    CHECK(photon_wait(request) == PHOTON_ERROR);

    /* The calls for ids and requests leave it alone. */
    barrier();
    int source;
    photon_cid cid;
    OK(photon_probe_completion(PHOTON_ANY_SOURCE, &flag, NULL, &cid, &source, NULL, PHOTON_PROBE_ANY));
    CHECK(!flag);
    OK(photon_probe_ledger(PHOTON_ANY_SOURCE, &flag, PHOTON_SEND_LEDGER, &status));
    if (RANKS > 1)
        expect_none(&own);
    status = probed(&all[PREVIOUS]);
    CHECK(status.size == most && !memcmp(&status.src_addr, &all[PREVIOUS], sizeof own));
    REFUSED(photon_recv(status.request, in, most - 1, 0), "needs");
    OK(photon_recv(status.request, in, sizeof in, 0));
    CHECK(is_filled(in, most, PREVIOUS) && !in[most]);
    REFUSED(photon_recv(status.request, in, sizeof in, 0), "no datagram");

    /* The sender's address is good for an answer, which is thrown away. */
    barrier();
    OK(photon_send(&status.src_addr, out, 3, 0, NULL));
    status = probed(NULL);
    CHECK(status.size == 3 && status.src_addr.global.proc_id == (uint64_t)NEXT);
    OK(photon_recv(status.request, NULL, 0, 0));
    expect_none(NULL);
}

void probed_datagrams_are_bounded(void)
{
    enum { MOST = 1024 };
    photon_rid requests[MOST];
    photon_addr own;
    OK(photon_get_dev_addr(AF_UNSPEC, &own));
    for (int i = 0; i <= MOST; i++) {
        OK(photon_send(&own, &i, sizeof i, 0, NULL));
        if (i < MOST)
            requests[i] = probed(NULL).request;
    }
    struct photon_status_t status;
    int value;
    CHECK(photon_probe(NULL, &value, &status) == PHOTON_ERROR_RESOURCE);
    for (int i = MOST - 1; i >= 0; i--) {
        OK(photon_recv(requests[i], &value, sizeof value, 0));
        CHECK(value == i);
    }
    OK(photon_recv(probed(NULL).request, &value, sizeof value, 0));
    CHECK(value == MOST);
}

void a_registered_address_gets_every_ranks_multicast(void)
{
    /* What lies behind an IPv4 address does not count. */
    photon_addr group, same, other, next = {.global = {0, (uint64_t)SELF + 1}};
    memset(&group, SELF + 1, sizeof group), memset(&same, 0, sizeof same);
    CHECK(inet_pton(AF_INET, "224.0.2.2", &group) && inet_pton(AF_INET, "224.0.2.2", &same));
    CHECK(inet_pton(AF_INET6, "ff0e::ffff:e000:202", &other));
    REFUSED(photon_unregister_addr(&group, AF_INET), "no member");
    REFUSED(photon_register_addr(&next, AF_INET), "prefix");
    OK(photon_register_addr(&group, AF_INET));
    barrier();
    int value = SELF, seen = 0;
    OK(photon_send(&other, &value, sizeof value, 0, NULL));
    OK(photon_send(&same, &value, sizeof value, 0, NULL));
    expect_none(&other);
    for (int i = 0; i < RANKS; i++) {
        struct photon_status_t status = probed(&same);
        OK(photon_recv(status.request, &value, sizeof value, 0));
        CHECK(status.src_addr.global.proc_id == (uint64_t)value);
        seen |= 1 << value;
    }
    CHECK(seen == (1 << RANKS) - 1);
    OK(photon_unregister_addr(&same, AF_INET));
    barrier();
    OK(photon_send(&group, &value, sizeof value, 0, NULL));
    expect_none(NULL);
}

void datagrams_are_events_on_any_endpoint(void)
{
    photon_addr group = {.global = {1, 2}};
    OK(photon_send_datagram(1, NEXT, "hello", 6));
    struct photon_event_t event = next_event(1, LEDGER, PHOTON_EVENT_KIND_DATAGRAM);
    CHECK(event.peer == PREVIOUS && event.size == 6 && !strcmp(event.data, "hello"));
    CHECK(!event.has_id && !event.words[0] && !event.words[1]);
    OK(photon_release_event(&event));

    OK(photon_join_multicast(1, &group));
    barrier();
    if (SELF == 0)
        OK(photon_send_multicast(1, &group, "all", 4));
    event = next_event(1, PHOTON_PROBE_ANY, PHOTON_EVENT_KIND_MULTICAST);
    CHECK(event.peer == 0 && !strcmp(event.data, "all") && !memcmp(event.words, &group, sizeof group));
    OK(photon_release_event(&event));
    OK(photon_leave_multicast(1, &group));
    REFUSED(photon_join_multicast(2, &group), "no endpoint");
    REFUSED(photon_send_multicast(1, NULL, "", 0), "`group` is NULL");
}
