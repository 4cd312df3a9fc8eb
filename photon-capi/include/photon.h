/* Photon: one-sided messaging with completion ids on both sides. Constants and data types. */
#ifndef PHOTON_H
#define PHOTON_H

#include <stdint.h>

#include "photon_atomics.h"
#include "photon_attributes.h"
#include "photon_collectives.h"
#include "photon_config.h"

/* Results. After any but PHOTON_OK, photon_last_error of photon_ext.h gives the reason. */
#define PHOTON_OK 0
#define PHOTON_ERROR_NOINIT 1
#define PHOTON_ERROR 2
#define PHOTON_ERROR_RESOURCE 4 /* probe, and try again */

/* For photon_cancel. */
#define PHOTON_SHUTDOWN 8

/* How the ranks find each other: meta_exch of the configuration. */
#define PHOTON_EXCH_TCP 0 /* refused */
#define PHOTON_EXCH_MPI 1
#define PHOTON_EXCH_PMI 2 /* the launcher, through PMI or PMIx */
#define PHOTON_EXCH_XSP 4 /* refused */
#define PHOTON_EXCH_EXTERNAL 8

/* For photon_probe_ledger: offers to read, and offers to write. */
#define PHOTON_SEND_LEDGER 0
#define PHOTON_RECV_LEDGER 1

/* The flags of a request. */
#define PHOTON_REQ_NIL 0
#define PHOTON_REQ_COMPLETED 1
#define PHOTON_REQ_PWC_NO_LCE 2 /* no local id */
#define PHOTON_REQ_PWC_NO_RCE 4 /* no remote id */

/* What a probe takes. */
#define PHOTON_PROBE_EVQ 1    /* local ids */
#define PHOTON_PROBE_LEDGER 2 /* remote ids */
#define PHOTON_PROBE_ANY 0xffff

#define PHOTON_ANY_TAG (-1)
#define PHOTON_ANY_SOURCE (-1)
#define PHOTON_ANY_SIZE (-1)

/* No call takes these. */
#define PHOTON_AMO_FADD 1
#define PHOTON_AMO_CSWAP 2

#ifdef __cplusplus
extern "C" {
#endif

/* A request's handle; 0 is none. */
typedef uint64_t photon_rid;

/* A completion id: the value u64 if size is 0, and otherwise size bytes at data. */
typedef struct {
    PHOTON_EXTENSION union {
        uint64_t u64;
        void *data;
    };
    uint32_t size;
} photon_cid;

/* A region's key: plain data, to be copied to peers. All zeros is no key. */
struct photon_buffer_priv_t {
    uint64_t key0;
    uint64_t key1;
};

/* A place in some rank's memory. addr is a virtual address of that rank. */
struct photon_buffer_t {
    uintptr_t addr;
    uint64_t size;
    struct photon_buffer_priv_t priv;
};

/* In a status, global.proc_id is the peer's rank. */
union photon_addr_t {
    uint8_t raw[16];
    unsigned long s_addr;
    struct {
        uint64_t prefix;
        uint64_t proc_id;
    } global;
    struct {
        uint32_t blk0;
        uint32_t blk1;
        uint32_t blk2;
        uint32_t blk3;
    } blkaddr;
};

struct photon_status_t {
    union photon_addr_t src_addr;
    photon_rid request;
    uint64_t size;
    int tag;
    int count;
    int error;
};

typedef union photon_addr_t photon_addr;
typedef union photon_addr_t *photonAddr;
typedef struct photon_buffer_priv_t *photonBufferPriv;
typedef struct photon_buffer_t *photonBuffer;
typedef struct photon_status_t *photonStatus;

#ifdef __cplusplus
}
#endif

#include "photon_api.h"

#endif
