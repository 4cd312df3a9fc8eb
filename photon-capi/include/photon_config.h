/* The configuration that photon_init takes. This header stands alone. */
#ifndef PHOTON_CONFIG_H
#define PHOTON_CONFIG_H

#include "photon_collectives.h"

/* Every one of these gives strict order. */
#define PHOTON_ORDER_DEFAULT 0
#define PHOTON_ORDER_NONE 1
#define PHOTON_ORDER_STRICT 2

#ifdef __cplusplus
extern "C" {
#endif

static const char *const PHOTON_ORDER_TO_STRING[] PHOTON_UNUSED = {
    "default", "none", "strict", "INVALID_COMP_ORDER"
};

/* DEFAULT is shared memory on the host and the best network beyond. A backend that the variable
 * PHOTON_BACKEND names overrides all of these. */
typedef enum {
    PHOTON_BACKEND_DEFAULT = 0,
    PHOTON_BACKEND_VERBS,
    PHOTON_BACKEND_UGNI,
    PHOTON_BACKEND_FI,
    PHOTON_BACKEND_MAX
} photon_cfg_backend_t;

static const char *const PHOTON_BACKEND_TO_STRING[] PHOTON_UNUSED = {
    "default", "verbs", "ugni", "fi", "INVALID_BACKEND"
};

/* Callers do not zero this struct, so it never gains a member. Members without a comment are not
 * read. A negative capacity means Photon's default. Names of devices and providers are only hints,
 * unless `backend` names their backend. */
struct photon_config_t {
    int address; /* this rank; written back with PHOTON_EXCH_MPI and PHOTON_EXCH_PMI */
    int nproc;   /* the number of ranks; likewise */

    struct {
        const char *eth_dev;
        const char *ib_dev; /* name[:port] items joined by +, or NULL */
        int use_cma;
        int use_ud;
        int num_srq;
        const char *ud_gid_prefix;
    } ibv;

    struct {
        const char *eth_dev;
        int bte_thresh; /* the size from which the bulk engine is used; 0 for the largest */
    } ugni;

    struct {
        const char *eth_dev; /* the network interface, or NULL */
        const char *domain;
        const char *node;
        const char *service;
        const char *provider; /* libfabric's provider, or NULL */
    } fi;

    struct {
        int use_forwarder; /* not 0: PHOTON_PROXY is yes by default */
        char **forwarder_eids;
    } forwarder;

    struct {
        int max_cid_size; /* the longest completion id in bytes, up to 1024 */
        int eager_buf_size;
        int pwc_buf_size;
        int small_msg_size;
        int small_pwc_size;
        int ledger_entries; /* at least this many ids fit each ledger */
        int max_rd;         /* the posts to one peer that may wait; 0 for no limit */
        int default_rd;
        int num_cq;
        int use_rcq;
    } cap;

    struct {
        int comp_order; /* a PHOTON_ORDER_ value */
    } attr;

    /* For PHOTON_EXCH_EXTERNAL. They return 0 on success, and their first argument is NULL. */
    struct {
        int (*barrier)(void *);                        /* ends photon_init */
        int (*allgather)(void *, void *, void *, int); /* send, receive, bytes per rank */
    } exch;

    void *comm;                   /* for PHOTON_EXCH_MPI: points to an MPI_Comm; NULL is the world */
    int meta_exch;                /* a PHOTON_EXCH_ value */
    photon_cfg_backend_t backend; /* see above */
    photon_cfg_coll_iface_t coll;
};

typedef struct photon_config_t *photonConfig;

#ifdef __cplusplus
}
#endif

#endif
