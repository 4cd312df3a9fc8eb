/* On 2 ranks, of which rank 1 takes nothing for a while: what that costs rank 0, and that it comes back. */
#include "support.h"

#include <sys/resource.h>
#include <unistd.h>

enum { MIB = 1 << 20, SLACK = 24 * MIB };

static struct window w;
static unsigned char bytes[20000];

/* The bytes of this process's address space. */
static long footprint(void)
{
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%ld", &pages) == 1 && !fclose(file));
    return pages * sysconf(_SC_PAGESIZE);
}

static void limit_footprint(rlim_t most)
{
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_AS, &limit));
    limit.rlim_cur = most < limit.rlim_max ? most : limit.rlim_max;
    CHECK(!setrlimit(RLIMIT_AS, &limit));
}

static int put(uint64_t n)
{
    return photon_put_with_completion(1, 8, &w.own, &w.next, id(0), id(n), NO_LCE);
}

static int empty_message(uint64_t n)
{
    return photon_send_message(0, 1, bytes, 0, n);
}

static int short_message(uint64_t n)
{
    return photon_send_message(0, 1, bytes, 200, n);
}

static int long_message(uint64_t n)
{
    return photon_send_message(0, 1, bytes, sizeof bytes, n);
}

static void take_in_order(uint64_t n)
{
    struct photon_event_t event;
    if (SELF == 0)
        return;
    OK(photon_wait_event(0, LEDGER, -1, &event));
    CHECK(!event.cause && event.id.u64 == n);
    OK(photon_release_event(&event));
}

static int announce(uint64_t n)
{
    photon_rid request;
    return photon_post_send_request_rdma(1, 8, n, &request);
}

static void take_announcement(uint64_t n)
{
    photon_rid request;
    OK(SELF == 0 ? photon_wait_any(NULL, &request) : photon_wait_send_request_rdma(n));
}

static int put_with_a_wrong_key(uint64_t n)
{
    return photon_put_with_completion(1, 8, &w.own, &w.own, id(n), id(0), NO_RCE);
}

static void take_failure(uint64_t n)
{
    if (SELF == 1)
        return;
    struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_FAILED);
    CHECK(event.id.u64 == n);
    OK(photon_release_event(&event));
}

struct kind {
    const char *name;
    int (*post)(uint64_t);
    void (*take)(uint64_t);
    /* How many are tried, and the most that each may cost. */
    uint64_t posts, cost;
};

/* With `room`, the process may grow by only that much. */
static void pile_up(struct kind kind, long room)
{
    uint64_t posts = 0, all[2];
    long before = footprint();
    if (SELF == 0) {
        int result = PHOTON_OK;
        limit_footprint(room ? (rlim_t)(before + room) : RLIM_INFINITY);
        while ((room || posts < kind.posts) && (result = kind.post(posts)) == PHOTON_OK)
            posts++;
        if (room)
            CHECK(result == PHOTON_ERROR && photon_last_failure(NULL, NULL, NULL) == PHOTON_CAUSE_EXHAUSTED);
        else
            CHECK(posts == kind.posts || result == PHOTON_ERROR_RESOURCE);
        long grown = footprint() - before;
        printf("%lu %s took %ld KiB\n", (unsigned long)posts, kind.name, grown >> 10);
        CHECK(room || grown < (long)(posts * kind.cost) + 4 * MIB);
        CHECK(result != PHOTON_ERROR_RESOURCE || grown < 96 * MIB);
    }
    OK(photon_exchange(&posts, all, sizeof posts));
    for (uint64_t n = 0; n < all[0]; n++)
        kind.take(n);
    retire();
    limit_footprint(RLIM_INFINITY);
    barrier();
    /* The heap keeps up to 16 MiB idle. Requests, which are many small blocks, can leave over half of their 47. */
    long left = SLACK + (kind.post == announce ? 12 * MIB : 0);
    /* The copies of long messages go when they have lain idle for a second or two. */
    for (int naps = 0; footprint() - before >= left; naps++) {
        CHECK(naps < 3000);
        usleep(10000);
    }
}

int main(void)
{
    const struct kind kinds[] = {
        {"puts", put, take_in_order, 2000000, 128},
        {"empty messages", empty_message, take_in_order, 1000000, 128},
        {"short messages", short_message, take_in_order, 1000000, 128 + 200},
        {"long messages", long_message, take_in_order, 1000000, 3 * sizeof bytes / 2},
        {"requests", announce, take_announcement, 200000, 320},
        {"failures", put_with_a_wrong_key, take_failure, 200000, 320},
    };
    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    config.cap.max_rd = 0;
    OK(photon_init(&config));
    CHECK(RANKS == 2);
    setvbuf(stdout, NULL, _IOLBF, 0);
    w = open_window(8, 0);
    barrier();
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        pile_up(kinds[i], 12 * MIB);
        pile_up(kinds[i], 0);
    }
    close_window(&w);
    OK(photon_finalize());
    puts("passed");
    return 0;
}
