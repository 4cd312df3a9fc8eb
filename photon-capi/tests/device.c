/* On 2 ranks of an RDMA device: transfers, attributes and counters. With two arguments, which are
 * shell commands that take the port down and bring it up, it waits for both device events. */
#include "support.h"

enum { SIZE = 100000 };

static void transfer(void)
{
    struct window w = open_window(3 * SIZE, 0);
    buffer to = at(w.next, SIZE), back = at(w.own, 2 * SIZE);
    for (uint64_t size = 10; size <= SIZE; size *= 100) {
        fill(w.bytes, size, SELF);
        OK(photon_put_with_completion(NEXT, size, &w.own, &to, id(1), id(2), 0));
        expect_local(1);
        expect(LEDGER, 2, PREVIOUS);
        CHECK(is_filled(w.bytes + SIZE, size, PREVIOUS));
        barrier();
        OK(photon_get_with_completion(NEXT, size, &back, &to, id(3), id(0), NO_RCE));
        expect_local(3);
        CHECK(is_filled(w.bytes + 2 * SIZE, size, SELF));
        barrier();
    }
    close_window(&w);
}

static void ask(void)
{
    char value[64], *device;
    uint64_t posts;
    OK(photon_get_counter(0, NEXT, "over_network", &posts));
    CHECK(posts == 6);
    OK(photon_get_attribute("backend", value, sizeof value));
    CHECK(!strcmp(value, "verbs"));
    OK(photon_get_attribute("device", value, sizeof value));
    OK(photon_get_dev_name(&device));
    CHECK(*device && !strcmp(device, value));
    REFUSED(photon_set_attribute("device", "another"), "fixed");
    OK(photon_set_attribute("retry_count", "6"));
    OK(photon_get_attribute("retry_count", value, sizeof value));
    CHECK(!strcmp(value, "6"));
}

static void await_device_event(const char *command, photon_device_event wanted)
{
    CHECK(system(command) == 0);
    for (int found = 0; !found;) {
        struct photon_event_t event;
        OK(photon_wait_event(0, PHOTON_PROBE_ANY, 20000000, &event));
        CHECK(event.kind != PHOTON_EVENT_KIND_NONE);
        found = event.kind == PHOTON_EVENT_KIND_DEVICE && event.words[0] == wanted;
        CHECK(!found || strstr(event.text, "port"));
        OK(photon_release_event(&event));
    }
}

int main(int argc, char **argv)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    config.backend = PHOTON_BACKEND_VERBS;
    config.ibv.ib_dev = NULL;
    OK(photon_init(&config));
    transfer();
    ask();
    if (argc == 3 && SELF == 0) {
        await_device_event(argv[1], PHOTON_DEVICE_PORT_DOWN);
        await_device_event(argv[2], PHOTON_DEVICE_PORT_UP);
    }
    OK(photon_finalize());
    printf("rank %d of %d passed\n", config.address, config.nproc);
    return 0;
}
