/* usage: cases [NAME...]. It runs the named cases, or all. */
#include "cases.h"

static void nothing_works_uninitialised(void)
{
    int flag, source;
    photon_cid cid;
    photon_rid request;
    const struct photon_buffer_priv_t *key;
    CHECK(!photon_initialized() && photon_rank() == -1);
    CHECK(photon_register_buffer(&flag, 4) == PHOTON_ERROR_NOINIT);
    CHECK(photon_get_buffer_private(&flag, 4, &key) == PHOTON_ERROR_NOINIT && !key);
    CHECK(photon_put_with_completion(0, 0, NULL, NULL, id(1), id(2), 0) == PHOTON_ERROR_NOINIT);
    CHECK(photon_probe_completion(-1, &flag, NULL, &cid, &source, NULL, EVQ) == PHOTON_ERROR_NOINIT);
    CHECK(photon_collective_init(PHOTON_COLL_BARRIER, id(1), &request, 0) == PHOTON_ERROR_NOINIT);
    CHECK(photon_wait(1) == PHOTON_ERROR_NOINIT && photon_finalize() == PHOTON_ERROR_NOINIT);
    SAYS("photon_init");
}

static int never_meets(void *context)
{
    (void)context;
    return 7;
}

static int never_gathers(void *context, void *send, void *receive, int bytes)
{
    (void)context, (void)send, (void)receive, (void)bytes;
    return 7;
}

static void bad_configurations_are_refused(void)
{
    REFUSED(photon_init(NULL), "cfg");
    struct photon_config_t config = configuration(PHOTON_EXCH_TCP);
    REFUSED(photon_init(&config), "meta_exch");
    config.meta_exch = PHOTON_EXCH_EXTERNAL;
    config.exch.barrier = never_meets;
    config.exch.allgather = NULL;
    REFUSED(photon_init(&config), "exch.allgather");
    config.exch.allgather = never_gathers;
    config.address = -1, config.nproc = 2;
    REFUSED(photon_init(&config), "no rank -1");
    config.address = 0, config.nproc = 1000000;
    REFUSED(photon_init(&config), "65536");
    config.nproc = 2;
    REFUSED(photon_init(&config), "returned 7");
    config.backend = PHOTON_BACKEND_MAX;
    REFUSED(photon_init(&config), "backend");
}

static int is_wanted(const char *name, char **names)
{
    for (char **other = names; *other; other++)
        if (!strcmp(*other, name))
            return 1;
    return !*names;
}

int main(int argc, char **argv)
{
    setenv("PHOTON_ENDPOINTS", "2", 1);
    setenv("PHOTON_MAX_MESSAGE", "1M", 1);
    nothing_works_uninitialised();
    bad_configurations_are_refused();

    struct photon_config_t config = configuration(PHOTON_EXCH_PMI);
    config.cap.max_cid_size = LONGEST_ID;
    config.cap.ledger_entries = LEDGER_ENTRIES;
    OK(photon_init(&config));
    OK(photon_init(&config));
    CHECK(photon_initialized() && config.address == SELF && config.nproc == RANKS);

    int count = 0;
#define RUN(name)                   \
    if (is_wanted(#name, argv + 1)) \
        name(), retire(), barrier(), count++;
    CASES(RUN)
    CHECK(argc == 1 || count == argc - 1);

    uint64_t *survivor;
    OK(photon_alloc(8, (void **)&survivor));
    OK(photon_finalize());
    *survivor = 1;
    OK(photon_free(survivor));
    nothing_works_uninitialised();
    printf("rank %d of %d passed %d cases\n", config.address, config.nproc, count);
    return 0;
}
