/* What the classic interface lacks. All of it is thread-safe, and returns PHOTON_OK or an error.
 *
 * `endpoint` is below PHOTON_ENDPOINTS. Endpoint k talks to the peers' endpoint k, and shares no
 * lock with the others; the classic calls use endpoint 0. Descriptors, ids and flags are as for
 * photon_put_with_completion. With a negative timeout, only the endpoint's time limit holds. */
#ifndef PHOTON_EXT_H
#define PHOTON_EXT_H

#include "photon.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The job ---- */

/* Each is -1 while the library is not initialised. */
int photon_rank(void);
int photon_size(void);
int photon_endpoints(void);

/* Gathers `size` bytes from every rank, in rank order, through the bootstrap: slow, and meant for
 * exchanging keys. Every rank calls it. */
int photon_exchange(const void *mine, void *all, uint64_t size);

/* Limits each blocking call on the endpoint that has no timeout of its own, in place of
 * PHOTON_TIME_LIMIT; a negative limit is none. A call that meets it fails with PHOTON_CAUSE_TIMEOUT.
 * A request can then be waited for again, but a collective has failed for its whole group. */
int photon_set_time_limit(int endpoint, int64_t limit_us);

/* ---- Contexts ---- */

/* A place for one job. Every call of every Photon header acts on the calling thread's context, which is
 * the default one until that thread switches. Keys, requests, groups and events' ids are a job's own. */
typedef struct photon_context_t *photon_context;

#ifdef __cplusplus
#define PHOTON_CONTEXT_DEFAULT photon_context()
#else
#define PHOTON_CONTEXT_DEFAULT ((photon_context)0)
#endif

/* Makes a context that has no job yet: switch to it, and call photon_init. There can be 255 at once. */
int photon_context_create(photon_context *context);

/* Has this thread's later calls act on `context`, in which any number of threads may be. The context
 * that it was in goes to *previous, unless that is NULL. It takes no lock, and allocates nothing. */
int photon_context_switch(photon_context context, photon_context *previous);

/* Frees a context that has no job. The calls of a thread that is still in it fail, until it switches. */
int photon_context_free(photon_context context);

/* ---- Memory ---- */

/* Zeroed, page-aligned and registered memory. It is the fastest between the ranks of one host. */
int photon_alloc(uint64_t size, void **ptr);

/* Frees what photon_alloc gave, before or after photon_finalize. NULL is allowed. The
 * operations that use it as their local side must have ended. It fails while photon_register_buffer
 * has any of it registered, in any context. */
int photon_free(void *ptr);

/* A pointer to the bytes that rbuf names on proc, for plain loads and stores. It is NULL unless they
 * are from photon_alloc and shared memory reaches proc. It is valid until proc frees them or either
 * rank finalizes. A flush or a remote id comes after the stores before it. */
int photon_direct_pointer(int proc, photonBuffer rbuf, void **ptr);

/* ---- Errors ---- */

typedef enum {
    PHOTON_CAUSE_NONE = 0,
    PHOTON_CAUSE_BUSY,
    PHOTON_CAUSE_INVALID_ARGUMENT,
    PHOTON_CAUSE_OUT_OF_BOUNDS,
    PHOTON_CAUSE_INVALID_KEY,
    PHOTON_CAUSE_SETTING,
    PHOTON_CAUSE_BOOTSTRAP,
    PHOTON_CAUSE_UNAVAILABLE,
    PHOTON_CAUSE_EXHAUSTED,
    PHOTON_CAUSE_PEER_LOST,
    PHOTON_CAUSE_PEER_LEFT,
    PHOTON_CAUSE_NOT_INITIALIZED,
    PHOTON_CAUSE_TIMEOUT,
    PHOTON_CAUSE_TRANSPORT,
    PHOTON_CAUSE_REVOKED, /* see photon_revoke */
    PHOTON_CAUSE_DEADLOCK /* ranks disagree on a group's members, or on the order of collectives */
} photon_cause;

/* Why the calling thread's last failed call failed. Never NULL, and valid until its next one. */
const char *photon_last_error(void);

/* The same as a class, with the peer (or -1) and, if the error is a failed operation that a probe
 * met, its id: the local one, or failing that the remote one. Any argument may be NULL. */
photon_cause photon_last_failure(int *peer, int *has_id, photon_cid *id);

/* ---- Events ---- */

typedef enum {
    PHOTON_EVENT_KIND_NONE = 0,
    PHOTON_EVENT_KIND_LOCAL,     /* peer, id, size; words[0] is an atomic's old value */
    PHOTON_EVENT_KIND_REMOTE,    /* peer, id, size */
    PHOTON_EVENT_KIND_MESSAGE,   /* peer, id, size, data; words[0] is the tag */
    PHOTON_EVENT_KIND_POSTED,    /* id, words */
    PHOTON_EVENT_KIND_FAILED,    /* peer, id if has_id, cause, text: an operation of this rank */
    PHOTON_EVENT_KIND_REJECTED,  /* the same, of a peer's operation on a released region */
    PHOTON_EVENT_KIND_PEER_LOST, /* peer, cause, text */
    PHOTON_EVENT_KIND_DEVICE,    /* text; words[0] is a photon_device_event, [1] the raw code */
    PHOTON_EVENT_KIND_COLLECTIVE, /* id; size is the bytes of `out` up to the last one stored */
    PHOTON_EVENT_KIND_RECEIVED,  /* peer, id, size; words[0] is the tag, [1] the id of the receive */
    PHOTON_EVENT_KIND_DATAGRAM,  /* peer, size, data */
    PHOTON_EVENT_KIND_MULTICAST  /* the same; words[0] and [1] hold the group's photon_addr */
} photon_event_kind;

typedef enum {
    PHOTON_DEVICE_UNKNOWN = 0,
    PHOTON_DEVICE_PORT_UP,
    PHOTON_DEVICE_PORT_DOWN,
    PHOTON_DEVICE_ADDRESS_CHANGE,
    PHOTON_DEVICE_QUEUE_PAIR_ERROR,
    PHOTON_DEVICE_COMPLETION_QUEUE_ERROR,
    PHOTON_DEVICE_RECEIVE_QUEUE_ERROR,
    PHOTON_DEVICE_RECEIVE_QUEUE_LIMIT,
    PHOTON_DEVICE_FATAL,
    PHOTON_DEVICE_NOTICE
} photon_device_event;

/* has_id says whether there is an id. Other members that its kind does not list are 0, and peer is
 * then -1. Later releases may add kinds and causes. */
struct photon_event_t {
    photon_event_kind kind;
    photon_cause cause;
    int peer;
    int has_id;
    photon_cid id;
    uint64_t size;
    uint64_t words[4];
    void *data;
    const char *text;
    uint64_t reserved[4];
};

/* Takes the next event, or with kind NONE says that the time is up. It spins, then yields, then
 * sleeps; with a timeout of 0 it is a probe. flags is PHOTON_PROBE_EVQ for what this rank started,
 * PHOTON_PROBE_LEDGER for what peers did, or PHOTON_PROBE_ANY; each takes lost peers and device
 * events. photon_probe_completion leaves for this call the kinds that it cannot report. */
int photon_wait_event(int endpoint, int flags, int64_t timeout_us, struct photon_event_t *event);

/* An event owns its data, its text and the bytes of its id. This frees them, on any thread and in any
 * context, and leaves an event of kind NONE, which owns nothing. A copy of it then fails. */
int photon_release_event(struct photon_event_t *event);

/* Queues an event of the program's own, and wakes photon_wait_event. words is NULL or 4 values.
 * It returns PHOTON_ERROR_RESOURCE while PHOTON_QUEUE_DEPTH of them wait. */
int photon_post_event(int endpoint, uint64_t id, const uint64_t *words);

/* ---- Messages ---- */

/* Sends a copy of up to PHOTON_MAX_MESSAGE bytes to a rank that has prepared nothing, in order with
 * the remote ids of puts. It returns PHOTON_ERROR_RESOURCE while too much waits for that rank. */
int photon_send_message(int endpoint, int proc, const void *data, uint64_t size, uint64_t id);

/* The same with a tag, which is otherwise 0. It comes with the event, and a receive can choose by it. */
int photon_send_tagged(int endpoint, int proc, const void *data, uint64_t size, uint64_t id,
                       uint64_t tag);

/* The same from registered memory, of which a long message makes no copy. It may be reused at the
 * local id `local`, which for a long message comes once proc has probed for it, or at a flush. */
int photon_send_from(int endpoint, int proc, uint64_t size, photonBuffer lbuf, uint64_t id,
                     uint64_t tag, uint64_t local);

/* Has the next message from proc, or PHOTON_ANY_SOURCE, with *tag, or with any if that is NULL, land
 * in `size` bytes of any memory. Its event is then of kind RECEIVED. A message takes the oldest receive
 * that it fits when a probe comes to it. If that is too short, the receive ends in an event of kind
 * FAILED and the message arrives as usual. One for a single rank also fails when that has gone. It
 * returns PHOTON_ERROR_RESOURCE while PHOTON_QUEUE_DEPTH are posted. */
int photon_receive_message(int endpoint, int proc, const uint64_t *tag, void *data, uint64_t size,
                           uint64_t id);

/* Withdraws the oldest receive with this id, unless a message has taken it. */
int photon_cancel_receive(int endpoint, uint64_t id, int *cancelled);

/* ---- Datagrams. photon_api.h says what addresses are. ---- */

/* The most bytes in one, which is the same on all ranks; -1 while the library is not initialised. */
int photon_max_datagram(void);

/* photon_send, photon_register_addr and photon_unregister_addr, on any endpoint. What arrives is an
 * event for photon_wait_event with PHOTON_PROBE_LEDGER; on endpoint 0, photon_probe may take it instead. */
int photon_send_datagram(int endpoint, int proc, const void *data, uint64_t size);
int photon_send_multicast(int endpoint, const photon_addr *group, const void *data, uint64_t size);
int photon_join_multicast(int endpoint, const photon_addr *group);
int photon_leave_multicast(int endpoint, const photon_addr *group);

/* ---- Transfers ---- */

/* The classic calls, on any endpoint. */
int photon_endpoint_put(int endpoint, int proc, uint64_t size, photonBuffer lbuf, photonBuffer rbuf,
                        photon_cid local, photon_cid remote, int flags);
int photon_endpoint_get(int endpoint, int proc, uint64_t size, photonBuffer lbuf, photonBuffer rbuf,
                        photon_cid local, photon_cid remote, int flags);
int photon_endpoint_probe(int endpoint, int proc, int *flag, int *remaining, photon_cid *comp,
                          int *src, void (*cb)(photon_cid), int flags);

/* Up to 16,777,216 parts under one completion. Part i is lbufs[i].size bytes. Here and below, if any
 * is out of range, or two overlap where they are written, none moves. */
int photon_put_vectored(int endpoint, int proc, uint64_t count, const struct photon_buffer_t *lbufs,
                        const struct photon_buffer_t *rbufs, photon_cid local, photon_cid remote,
                        int flags);
int photon_get_vectored(int endpoint, int proc, uint64_t count, const struct photon_buffer_t *lbufs,
                        const struct photon_buffer_t *rbufs, photon_cid local, photon_cid remote,
                        int flags);

/* `count` parts of `size` bytes, whose starts are `local` and `remote` bytes apart. */
struct photon_stride_t {
    uint64_t count;
    uint64_t size;
    uint64_t local;
    uint64_t remote;
};

int photon_put_strided(int endpoint, int proc, const struct photon_stride_t *stride,
                       photonBuffer lbuf, photonBuffer rbuf, photon_cid local, photon_cid remote,
                       int flags);
int photon_get_strided(int endpoint, int proc, const struct photon_stride_t *stride,
                       photonBuffer lbuf, photonBuffer rbuf, photon_cid local, photon_cid remote,
                       int flags);

/* `count` steps, whose starts are `local` and `remote` bytes apart. */
struct photon_dimension_t {
    uint64_t count;
    uint64_t local;
    uint64_t remote;
};

/* Parts of `size` bytes along `count` dimensions, at most 16, the innermost first. */
struct photon_stride_nd_t {
    uint64_t size;
    uint64_t count;
    const struct photon_dimension_t *dimensions;
};

int photon_put_strided_nd(int endpoint, int proc, const struct photon_stride_nd_t *stride,
                          photonBuffer lbuf, photonBuffer rbuf, photon_cid local, photon_cid remote,
                          int flags);
int photon_get_strided_nd(int endpoint, int proc, const struct photon_stride_nd_t *stride,
                          photonBuffer lbuf, photonBuffer rbuf, photon_cid local, photon_cid remote,
                          int flags);

/* What an atomic does to an aligned 64-bit word. */
typedef enum {
    PHOTON_WORD_ADD = 1,
    PHOTON_WORD_SWAP,
    PHOTON_WORD_AND,
    PHOTON_WORD_OR,
    PHOTON_WORD_XOR,
    PHOTON_WORD_MIN,
    PHOTON_WORD_MAX,
    PHOTON_WORD_SIGNED_MIN,
    PHOTON_WORD_SIGNED_MAX
} photon_word_op;

/* Atomics on the word at rbuf. lbuf, unless it is NULL, is registered and receives the old value. */
int photon_fetch_op(int endpoint, int proc, photonBuffer lbuf, photonBuffer rbuf, photon_word_op op,
                    uint64_t operand, photon_cid local, photon_cid remote, int flags);
int photon_compare_swap(int endpoint, int proc, photonBuffer lbuf, photonBuffer rbuf,
                        uint64_t expected, uint64_t desired, photon_cid local, photon_cid remote,
                        int flags);

/* What an atomic does to an aligned number. */
typedef enum {
    PHOTON_UPDATE_ADD = 1,
    PHOTON_UPDATE_SWAP,
    PHOTON_UPDATE_AND, /* these three take integers */
    PHOTON_UPDATE_OR,
    PHOTON_UPDATE_XOR,
    PHOTON_UPDATE_MIN,
    PHOTON_UPDATE_MAX,
    PHOTON_UPDATE_COMPARE_SWAP, /* stores the operand if the number has the bits of *expected */
    PHOTON_UPDATE_READ
} photon_update_op;

/* As photon_fetch_op, on a 32-bit or 64-bit integer, a float or a double. operand and expected point
 * to such a number, where op needs one. Atomics and accumulates on one number are atomic against those
 * of the same type. */
int photon_update(int endpoint, int proc, photonBuffer lbuf, photonBuffer rbuf,
                  photon_datatype datatype, photon_update_op op, const void *operand,
                  const void *expected, photon_cid local, photon_cid remote, int flags);

/* Reduces `count` numbers at lbuf with those at the aligned rbuf, which the results replace, each
 * atomically. It takes the integer types, floats and doubles, and the operators up to _XOR. The source
 * and the ids are as for a put. */
int photon_accumulate(int endpoint, int proc, uint64_t count, photon_datatype datatype,
                      photon_coll_op op, photonBuffer lbuf, photonBuffer rbuf, photon_cid local,
                      photon_cid remote, int flags);

/* A put, and once it is visible an atomic on proc's word at `signal`. The ids follow the atomic. */
int photon_put_with_signal(int endpoint, int proc, uint64_t size, photonBuffer lbuf,
                           photonBuffer rbuf, photonBuffer signal, photon_word_op op,
                           uint64_t operand, photon_cid local, photon_cid remote, int flags);

/* No later operation to proc takes effect before all earlier ones are visible there. */
int photon_fence(int endpoint, int proc);

/* Returns when every earlier put, atomic and accumulate to proc, or with PHOTON_ANY_SOURCE to
 * any rank, is visible there. */
int photon_flush(int endpoint, int proc);

/* Comparisons of a word with a value, as unsigned numbers. */
typedef enum {
    PHOTON_CMP_EQ = 1,
    PHOTON_CMP_NE,
    PHOTON_CMP_LT,
    PHOTON_CMP_LE,
    PHOTON_CMP_GT,
    PHOTON_CMP_GE
} photon_cmp;

/* Makes progress until an aligned, registered word of this rank compares so with `value`, and
 * stores it in *seen unless that is NULL. If time runs out the cause is PHOTON_CAUSE_TIMEOUT. */
int photon_wait_until(int endpoint, const volatile uint64_t *word, photon_cmp cmp, uint64_t value,
                      int64_t timeout_us, uint64_t *seen);

/* ---- Collectives. The members of a group start them in the same order. ---- */

typedef enum {
    PHOTON_COLLECTIVE_BARRIER = 1,
    PHOTON_COLLECTIVE_BROADCAST, /* the root's `in` to every `out` */
    PHOTON_COLLECTIVE_REDUCE,    /* to the root's `out` */
    PHOTON_COLLECTIVE_ALLREDUCE,
    PHOTON_COLLECTIVE_SCAN,      /* over this rank and the lower ones */
    PHOTON_COLLECTIVE_GATHER,    /* to the root's `out`, in rank order */
    PHOTON_COLLECTIVE_ALLGATHER,
    PHOTON_COLLECTIVE_EXCLUSIVE_SCAN, /* over the lower ranks; the first member's `out` stays */
    PHOTON_COLLECTIVE_SCATTER,        /* a block of the root's `in` to each `out` */
    PHOTON_COLLECTIVE_ALLTOALL,
    PHOTON_COLLECTIVE_REDUCE_SCATTER, /* a block of the reduction to each `out` */
    /* These have blocks of any lengths, and so need extras. */
    PHOTON_COLLECTIVE_GATHERV,        /* count; the root's out_counts */
    PHOTON_COLLECTIVE_ALLGATHERV,     /* count; out_counts */
    PHOTON_COLLECTIVE_SCATTERV,       /* the root's in_counts; count */
    PHOTON_COLLECTIVE_ALLTOALLV,      /* in_counts; out_counts */
    PHOTON_COLLECTIVE_REDUCE_SCATTERV /* in_counts, without offsets */
} photon_collective_kind;

/* Members that its kind has no use for are not read. Neither buffer need be registered.
 *
 * In place: with `in` NULL the values are at `out`. For GATHERV and ALLGATHERV they are in this member's
 * block there, and ALLTOALLV takes the counts of `out` for both sides. For GATHER and ALLGATHER, let `in`
 * point to that block. A reduce-scatter leaves its block at the front. The root of a scatter passes NULL
 * for either buffer, and its block stays where it is. */
struct photon_collective_t {
    photon_collective_kind kind;
    photon_coll_comm group;   /* from photon_collective_comm_create; NULL is all ranks */
    int root;                 /* a rank of the job */
    const void *in;           /* a post copies it */
    void *out;
    uint64_t count;           /* the values of each member, or of each block */
    photon_datatype datatype; /* an integer type, PHOTON_FLOAT or PHOTON_DOUBLE */
    photon_coll_op op;
};

/* A reduction of the caller's own, on elements of 1 to 2,048 bytes. combine replaces each of `count`
 * aligned elements at `higher` with its reduction with the one at `lower`, which is from lower ranks. It
 * has to be associative. It runs inside Photon, perhaps on the progress thread, and must not call it. */
struct photon_reduction_t {
    void (*combine)(const void *lower, void *higher, uint64_t count, void *context);
    void *context;
    uint64_t size;
    int commutes; /* whether the operands may change places, which makes long reductions faster */
};

/* The arrays have an entry for each member, and count values. Without offsets the blocks follow each
 * other. Those of `out` must not overlap. A reduction takes the place of datatype and op. */
struct photon_collective_extras_t {
    const uint64_t *in_counts;
    const uint64_t *in_offsets;
    const uint64_t *out_counts;
    const uint64_t *out_offsets;
    const struct photon_reduction_t *reduction;
};

/* Returns when this member has its result. After a failure `out` is undefined, except that a
 * reduction in place of up to 64 KiB has its input back. */
int photon_collective_run(int endpoint, const struct photon_collective_t *call);

/* Returns at once. The end is an event of kind COLLECTIVE or FAILED; to photon_probe_completion it
 * is a local id. It returns PHOTON_ERROR_RESOURCE while PHOTON_QUEUE_DEPTH of them are open.
 * `out` is the library's until then. */
int photon_collective_post(int endpoint, const struct photon_collective_t *call, uint64_t id);

/* The same two with extras, which may be NULL. Only a reduction's context has to outlast the call. */
int photon_collective_run_with(int endpoint, const struct photon_collective_t *call,
                               const struct photon_collective_extras_t *extras);
int photon_collective_post_with(int endpoint, const struct photon_collective_t *call,
                                const struct photon_collective_extras_t *extras, uint64_t id);

/* Frees a group, even while its collectives are open or after photon_finalize. NULL is allowed. */
int photon_collective_comm_free(photon_coll_comm group);

/* The members of a group, in ascending order, which is that of their blocks in a collective. `ranks`
 * has room for all of them. It or `count` may be NULL. */
int photon_group_members(photon_coll_comm group, int *ranks, int *count);

/* As photon_exchange, but as a collective of a group, in which the launcher has no part. */
int photon_group_exchange(int endpoint, photon_coll_comm group, const void *mine, void *all,
                          uint64_t size);

/* ---- Recovery. These work on a group whose collectives have failed. NULL is all ranks. ---- */

/* Every survivor calls it, and all get the same results, even if more die meanwhile: in *value the
 * bitwise and of their values, and in `lost` the *count members that have died or finalized, in
 * ascending order. `lost` has room for every member. It or `count` may be NULL. */
int photon_agree(int endpoint, photon_coll_comm group, uint64_t *value, int *lost, int *count);

/* Every survivor calls it, and gets the same new group, of the members that are not lost. They keep
 * their ranks. Each frees it with photon_collective_comm_free. A failure leaves *survivors as it was. */
int photon_shrink(int endpoint, photon_coll_comm group, photon_coll_comm *survivors);

/* Fails the group's open and later collectives on all members, with PHOTON_CAUSE_REVOKED. One member
 * calls it, and does not wait. */
int photon_revoke(int endpoint, photon_coll_comm group);

/* ---- Asking ---- */

typedef enum {
    PHOTON_PEER_UNTOUCHED = 0,
    PHOTON_PEER_ACTIVE,
    PHOTON_PEER_LEFT, /* it finalized */
    PHOTON_PEER_LOST  /* it died, or cannot be reached */
} photon_peer_state;

int photon_get_peer_state(int endpoint, int proc, photon_peer_state *state);

/* A counter of the traffic with proc, or with PHOTON_ANY_SOURCE with all. */
int photon_get_counter(int endpoint, int proc, const char *name, uint64_t *value);

/* The name of each counter, from index 0; NULL after the last. */
const char *photon_counter_name(int index);

/* Copies the value of an attribute, with its terminator, into `size` bytes. */
int photon_get_attribute(const char *name, char *value, uint64_t size);
int photon_set_attribute(const char *name, const char *value);

/* Calls visit for each attribute. Its strings are valid during the call. */
int photon_list_attributes(void (*visit)(void *context, const char *name, const char *value,
                                         int settable),
                           void *context);

#ifdef __cplusplus
}
#endif

#endif
