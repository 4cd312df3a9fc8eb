/* Preloaded in the guest, this lets uDAPL's UD extension run on Soft-RoCE. It addresses by LID alone,
 * so each such address handle is given the port's own GID. scripts/softroce/run-tests makes up the LID. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

enum { GID_INDEX = 1, MADE_UP_LID = 7 };

struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *wanted)
{
    __typeof__(ibv_create_ah) *create = dlsym(RTLD_NEXT, "ibv_create_ah");
    struct ibv_ah_attr path = *wanted;

    if (!path.is_global) {
        /* The providers ask the device for their LID, and get 0. */
        if (path.dlid != 0 && path.dlid != MADE_UP_LID) {
            errno = EHOSTUNREACH;
            return NULL;
        }
        path.is_global = 1;
        path.grh = (struct ibv_global_route){.sgid_index = GID_INDEX, .hop_limit = 1};
        if (ibv_query_gid(domain->context, path.port_num, GID_INDEX, &path.grh.dgid))
            return NULL;
    }
    return create(domain, &path);
}
