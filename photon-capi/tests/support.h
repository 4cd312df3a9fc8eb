/* What the C tests share. They run on any number of ranks, in a ring. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(claim)                                                                             \
    do {                                                                                         \
        if (!(claim)) {                                                                          \
            fprintf(stderr, "%s:%d: rank %d: %s is false; the last error is: %s\n", __FILE__,    \
                    __LINE__, photon_rank(), #claim, photon_last_error());                       \
            _Exit(1);                                                                            \
        }                                                                                        \
    } while (0)
#define OK(call) CHECK((call) == PHOTON_OK)
#define SAYS(words) CHECK(strstr(photon_last_error(), words))
#define REFUSED(call, words)           \
    do {                               \
        CHECK((call) == PHOTON_ERROR); \
        SAYS(words);                   \
    } while (0)

#define SELF photon_rank()
#define RANKS photon_size()
#define NEXT ((SELF + 1) % RANKS)
#define PREVIOUS ((SELF + RANKS - 1) % RANKS)

enum {
    NO_LCE = PHOTON_REQ_PWC_NO_LCE,
    NO_RCE = PHOTON_REQ_PWC_NO_RCE,
    EVQ = PHOTON_PROBE_EVQ,
    LEDGER = PHOTON_PROBE_LEDGER,
    MOST_RANKS = 16
};

typedef struct photon_buffer_t buffer;

/* The members that Photon does not read hold garbage, as they do under HPX-5. */
static inline struct photon_config_t configuration(int exchange)
{
    struct photon_config_t config;
    memset(&config, 0xa5, sizeof config);
    config.ibv.ib_dev = "qib0+mlx4_0";
    config.fi.eth_dev = NULL;
    config.fi.provider = "sockets";
    config.forwarder.use_forwarder = 0;
    config.cap.max_cid_size = config.cap.ledger_entries = config.cap.max_rd = -1;
    config.attr.comp_order = PHOTON_ORDER_DEFAULT;
    config.comm = NULL;
    config.meta_exch = exchange;
    config.backend = PHOTON_BACKEND_DEFAULT;
    return config;
}

static inline photon_cid id(uint64_t value)
{
    photon_cid cid;
    cid.u64 = value;
    cid.size = 0;
    return cid;
}

static inline buffer describe(void *start, uint64_t size)
{
    const struct photon_buffer_priv_t *key;
    OK(photon_get_buffer_private(start, size, &key));
    buffer whole = {(uintptr_t)start, size, *key};
    return whole;
}

static inline buffer at(buffer whole, uint64_t offset)
{
    whole.addr += offset;
    whole.size -= offset;
    return whole;
}

static inline void barrier(void)
{
    struct photon_collective_t call;
    memset(&call, 0, sizeof call);
    call.kind = PHOTON_COLLECTIVE_BARRIER;
    OK(photon_collective_run(0, &call));
}

/* Zeroed memory of the same size on every rank. */
struct window {
    unsigned char *bytes;
    uint64_t *words;
    buffer own, next, all[MOST_RANKS];
    int allocated;
};

static inline struct window open_window(uint64_t size, int allocated)
{
    struct window window;
    void *start = NULL;
    if (allocated)
        OK(photon_alloc(size, &start));
    else
        OK(photon_register_buffer(start = calloc(size, 1), size));
    window.bytes = (unsigned char *)start;
    window.words = (uint64_t *)start;
    window.own = describe(start, size);
    window.allocated = allocated;
    CHECK(RANKS <= MOST_RANKS);
    OK(photon_exchange(&window.own, window.all, sizeof window.own));
    window.next = window.all[NEXT];
    return window;
}

static inline void close_window(struct window *window)
{
    barrier();
    if (window->allocated) {
        OK(photon_free(window->bytes));
    } else {
        OK(photon_unregister_buffer(window->bytes, window->own.size));
        free(window->bytes);
    }
}

static inline unsigned char pattern(int seed, uint64_t index)
{
    return (unsigned char)(1 + (seed * 31 + index) % 251);
}

static inline void fill(unsigned char *bytes, uint64_t size, int seed)
{
    for (uint64_t i = 0; i < size; i++)
        bytes[i] = pattern(seed, i);
}

static inline int is_filled(const unsigned char *bytes, uint64_t size, int seed)
{
    for (uint64_t i = 0; i < size; i++)
        if (bytes[i] != pattern(seed, i))
            return 0;
    return 1;
}

/* Probes until an id comes, which has to be this value from this source. */
static inline void expect(int kind, uint64_t value, int source)
{
    int found = 0, from;
    photon_cid cid;
    while (!found)
        OK(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &cid, &from, NULL, kind));
    CHECK(cid.size == 0 && cid.u64 == value && from == source);
}

static inline void expect_local(uint64_t value)
{
    expect(EVQ, value, PHOTON_ANY_SOURCE);
}

/* Makes only local probes, of which none may find an id, until nothing is left. */
static inline void retire(void)
{
    int found, from, remaining;
    photon_cid cid;
    do {
        OK(photon_probe_completion(PHOTON_ANY_SOURCE, &found, &remaining, &cid, &from, NULL, EVQ));
        CHECK(!found && cid.u64 == 0);
    } while (remaining);
}

static inline struct photon_event_t next_event(int endpoint, int flags, photon_event_kind kind)
{
    struct photon_event_t event;
    OK(photon_wait_event(endpoint, flags, -1, &event));
    CHECK(event.kind == kind);
    return event;
}

#endif
