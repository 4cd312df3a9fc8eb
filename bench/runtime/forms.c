/* The C form of the 8-byte put, as a library that src/forms.rs loads beside its own Photon. */
#include <photon.h>
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>

static struct photon_buffer_t theirs;
static uint64_t *inbox;
static int peer;

#define TRY(call)                                                    \
    do {                                                             \
        if (__builtin_expect((call) != PHOTON_OK, 0)) {              \
            fprintf(stderr, "%s: %s\n", #call, photon_last_error()); \
            exit(1);                                                 \
        }                                                            \
    } while (0)

static int no_barrier(void *context)
{
    (void)context;
    return 0;
}

/* Joins a job of two ranks, and returns this one's inbox of `slots` words. */
uint64_t *forms_open(int rank, uint64_t slots, int (*allgather)(void *, void *, void *, int))
{
    struct photon_config_t settings = {
        .address = rank,
        .nproc = 2,
        .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, 1},
        .exch = {no_barrier, allgather},
        .meta_exch = PHOTON_EXCH_EXTERNAL,
    };
    TRY(photon_init(&settings));
    const struct photon_buffer_priv_t *key;
    TRY(photon_alloc(8 * slots, (void **)&inbox));
    TRY(photon_get_buffer_private(inbox, 8 * slots, &key));
    struct photon_buffer_t mine = {(uintptr_t)inbox, 8 * slots, *key}, all[2];
    TRY(allgather(NULL, &mine, all, sizeof mine));
    theirs = all[peer = !rank];
    return inbox;
}

/* Puts `first`, `first + 1` and so on into the peer's slots, each as its own remote id or with none. */
void forms_put(uint64_t first, uint64_t slots, int with_ids)
{
    const int flags = PHOTON_REQ_PWC_NO_LCE | (with_ids ? 0 : PHOTON_REQ_PWC_NO_RCE);
    uint64_t value;
    struct photon_buffer_t from = {(uintptr_t)&value, 8, {0, 0}}, to = theirs;
    for (value = first; value < first + slots; value++, to.addr += 8)
        TRY(photon_put_with_completion(peer, 8, &from, &to, (photon_cid){.u64 = 0},
                                       (photon_cid){.u64 = value}, flags));
}

/* Waits for so many remote ids, and returns their sum. */
uint64_t forms_take(uint64_t count)
{
    uint64_t sum = 0;
    while (count > 0) {
        int found, source;
        photon_cid id;
        TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL,
                                    PHOTON_PROBE_ANY));
        sum += found ? id.u64 : 0;
        count -= found;
    }
    return sum;
}

void forms_close(void)
{
    TRY(photon_finalize());
}
