/* On a network, with use_forwarder: rank 0 is the proxy of the others. It returns first, and they talk on. */
#include "support.h"

enum { SIZE = 100000 };

int main(void)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    config.forwarder.use_forwarder = 1;
    OK(photon_init(&config));
    CHECK(RANKS == 3);
    struct window w = open_window(2 * SIZE, 0);
    char proxy[16];
    if (SELF > 0) {
        OK(photon_get_attribute("proxy", proxy, sizeof proxy));
        CHECK(!strcmp(proxy, "rank 0"));
    }
    if (SELF == 1) {
        buffer to = at(w.next, SIZE);
        fill(w.bytes, SIZE, SELF);
        OK(photon_put_with_completion(NEXT, SIZE, &w.own, &to, id(1), id(2), 0));
        expect_local(1);
    } else if (SELF == 2) {
        expect(LEDGER, 2, PREVIOUS);
        CHECK(is_filled(w.bytes + SIZE, SIZE, PREVIOUS));
    }
    OK(photon_finalize());
    printf("rank %d of %d passed\n", config.address, config.nproc);
    return 0;
}
