// Each rank puts a square into the next rank's vector.
#include <photon_ext.h>

#include <cstdio>
#include <stdexcept>
#include <vector>

static void check(int result)
{
    if (result != PHOTON_OK)
        throw std::runtime_error(photon_last_error());
}

int main()
{
    photon_config_t config{};
    config.meta_exch = PHOTON_EXCH_PMI;
    check(photon_init(&config));
    const int rank = photon_rank(), next = (rank + 1) % photon_size();

    std::vector<int> inbox(1);
    const photon_buffer_priv_t *key;
    check(photon_register_buffer(inbox.data(), sizeof(int)));
    check(photon_get_buffer_private(inbox.data(), sizeof(int), &key));
    photon_buffer_t mine{reinterpret_cast<uintptr_t>(inbox.data()), sizeof(int), *key};
    std::vector<photon_buffer_t> inboxes(photon_size());
    check(photon_exchange(&mine, inboxes.data(), sizeof mine));

    int square = (next + 2) * (next + 2);
    photon_buffer_t from{};
    from.addr = reinterpret_cast<uintptr_t>(&square);
    photon_cid id{};
    check(photon_put_with_completion(next, sizeof square, &from, &inboxes[next], id, id,
                                     PHOTON_REQ_PWC_NO_LCE));
    for (int found = 0, source; !found;)
        check(photon_probe_completion(PHOTON_ANY_SOURCE, &found, nullptr, &id, &source, nullptr,
                                      PHOTON_PROBE_ANY));
    std::printf("%d squared is %d\n", rank + 2, inbox[0]);
    check(photon_finalize());
}
