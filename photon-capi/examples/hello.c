/* Each rank puts a greeting into the next rank's memory. */
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int result)
{
    if (result != PHOTON_OK) {
        fprintf(stderr, "%s\n", photon_last_error());
        exit(1);
    }
}

int main(void)
{
    struct photon_config_t config = {.meta_exch = PHOTON_EXCH_PMI};
    check(photon_init(&config));
    int rank = config.address, next = (rank + 1) % config.nproc;

    /* Expose an inbox, and learn every rank's. */
    void *inbox;
    const struct photon_buffer_priv_t *key;
    check(photon_alloc(64, &inbox));
    check(photon_get_buffer_private(inbox, 64, &key));
    struct photon_buffer_t mine = {(uintptr_t)inbox, 64, *key};
    struct photon_buffer_t *inboxes = calloc(config.nproc, sizeof mine);
    check(photon_exchange(&mine, inboxes, sizeof mine));

    char text[64];
    struct photon_buffer_t from = {.addr = (uintptr_t)text};
    int size = sprintf(text, "hello from rank %d", rank);
    photon_cid id = {.u64 = 7};
    check(photon_put_with_completion(next, size, &from, &inboxes[next], id, id,
                                     PHOTON_REQ_PWC_NO_LCE));

    /* The remote id says that the bytes are here. */
    int found = 0, source;
    while (!found)
        check(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL,
                                      PHOTON_PROBE_ANY));
    printf("rank %d got id %d: %s\n", rank, (int)id.u64, (char *)inbox);

    check(photon_finalize());
    check(photon_free(inbox));
    free(inboxes);
    return 0;
}
