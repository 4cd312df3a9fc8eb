/* The classic calls. Any thread may make any of them at any time, except photon_init and
 * photon_finalize, which run alone in their context (see photon_ext.h). */
#ifndef PHOTON_API_H
#define PHOTON_API_H

#include "photon.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Lifecycle ---- */

int photon_initialized(void);

/* Every rank calls it. A second call for the same ranks does nothing, and one for others fails. */
int photon_init(photonConfig cfg);

/* No barrier: it waits only until what was posted has reached its targets' memory or ledgers. */
int photon_finalize(void);

/* Does nothing: what was accepted runs to its end. */
int photon_cancel(photon_rid request, int flags);

/* ---- Registration ---- */

/* Lets peers read and write a range, or only read it if one of its pages is read-only. One
 * inside a region adds a reference to that region. */
int photon_register_buffer(void *buf, uint64_t size);

/* Drops a reference, and releases the region with the last. */
int photon_unregister_buffer(void *buf, uint64_t size);

/* Points *pptr at the key of a region that holds the range, until that region is released. If
 * there is none it stores NULL and returns PHOTON_ERROR. It takes no lock. */
PHOTON_DIRECT
int photon_get_buffer_private(void *buf, uint64_t size, const struct photon_buffer_priv_t **pptr);

/* ---- Put and get with completion ---- */

/* These never wait: what has no room yet joins a backlog. The descriptors' sizes are ignored, and
 * with size 0 they may be NULL. lbuf's key may be all zero. `local` says that the source may be
 * reused or that the bytes are here; `remote` tells proc that the bytes are there or were read. */
PHOTON_DIRECT
int photon_put_with_completion(int proc, uint64_t size, photonBuffer lbuf, photonBuffer rbuf,
                               photon_cid local, photon_cid remote, int flags);
PHOTON_DIRECT
int photon_get_with_completion(int proc, uint64_t size, photonBuffer lbuf, photonBuffer rbuf,
                               photon_cid local, photon_cid remote, int flags);

/* Takes at most one id. *flag says whether it did; *src is the sender of a remote id, and otherwise
 * proc. remaining, which may be NULL, counts this rank's unretired requests to proc. cb, which may
 * be NULL, is called with the id; a remote id that is a value comes to it as 8 bytes at data. A
 * failed operation makes one probe return PHOTON_ERROR. */
PHOTON_DIRECT
int photon_probe_completion(int proc, int *flag, int *remaining, photon_cid *comp, int *src,
                            void (*cb)(photon_cid), int flags);

/* An atomic on the aligned PHOTON_INT64 or PHOTON_UINT64 at rbuf. lbuf, which is registered, holds
 * the operand and receives the old value. local and remote are ids, as for a get. */
PHOTON_DIRECT
int photon_atomic(int proc, photonBuffer lbuf, photonBuffer rbuf, photon_datatype datatype,
                  photon_atomic_op op, photon_rid local, photon_rid remote, int flags);

/* ---- Rendezvous. Local ranges are registered, and a negative tag matches any. ---- */

/* Offer proc a buffer to write, or to read. The request completes with proc's FIN. A buffer to
 * write that is offered to PHOTON_ANY_SOURCE waits for an announcement, and goes to its sender. */
int photon_post_recv_buffer_rdma(int proc, void *ptr, uint64_t size, int tag, photon_rid *request);
int photon_post_send_buffer_rdma(int proc, void *ptr, uint64_t size, int tag, photon_rid *request);

/* Wait for the oldest such offer that matches. Only the second looks at size. */
int photon_wait_recv_buffer_rdma(int proc, uint64_t size, int tag, photon_rid *request);
int photon_wait_send_buffer_rdma(int proc, uint64_t size, int tag, photon_rid *request);

/* Announce a wish to send, and wait for any rank's announcement. */
int photon_post_send_request_rdma(int proc, uint64_t size, int tag, photon_rid *request);
int photon_wait_send_request_rdma(int tag);

/* These take the request of an offer that was waited for. A get returns -1 for an unregistered
 * range, and -2 for one outside the offer. The FIN arrives after the data. */
int photon_get_buffer_remote(photon_rid request, photonBuffer ret_buf);
int photon_post_os_put(photon_rid request, int proc, void *ptr, uint64_t size, int tag,
                       uint64_t r_offset);
int photon_post_os_get(photon_rid request, int proc, void *ptr, uint64_t size, int tag,
                       uint64_t r_offset);
int photon_send_FIN(photon_rid request, int proc, int flags);

/* Transfers of which proc is not told. They return -1 for an unregistered range. */
int photon_post_os_put_direct(int proc, void *ptr, uint64_t size, photonBuffer rbuf, int flags,
                              photon_rid *request);
int photon_post_os_get_direct(int proc, void *ptr, uint64_t size, photonBuffer rbuf, int flags,
                              photon_rid *request);
int photon_post_os_putv_direct(int proc, void *ptr[], uint64_t size[], photonBuffer rbuf[],
                               int nbuf, int flags, photon_rid *request);
int photon_post_os_getv_direct(int proc, void *ptr[], uint64_t size[], photonBuffer rbuf[],
                               int nbuf, int flags, photon_rid *request);

/* ---- Requests. One that is reported complete is freed, unless it still owes a FIN. ---- */

/* Returns 0; -1 if the request failed; or 1, with *flag -1, for an unknown handle. *type, if
 * given, is 1 for a request that ends with a peer's FIN, and otherwise 0. */
int photon_test(photon_rid request, int *flag, int *type, photonStatus status);
int photon_wait(photon_rid request);

/* Wait for any request that ends on this rank, or for any that ends with a FIN. */
int photon_wait_any(int *ret_proc, photon_rid *ret_req);
int photon_wait_any_ledger(int *ret_proc, photon_rid *ret_req);

/* Looks at the oldest offer of a type, and leaves it there. */
int photon_probe_ledger(int proc, int *flag, int type, photonStatus status);

/* ---- Collectives. The ranks of a group join them in the same order. ---- */

typedef void *photon_coll_comm;

/* Prepare one collective of all ranks, or of the num_active ranks in the int array `active`. */
int photon_collective_init(photon_coll ctype, photon_cid local, photon_rid *request, int flags);
int photon_collective_init_new_comm(void *active, int num_active, int total, photon_coll ctype,
                                    photon_cid local, photon_rid *request, int flags);

/* Makes a group, for the collectives of photon_ext.h. No other rank takes part. It belongs to the
 * job, and after photon_finalize it can only be freed. */
int photon_collective_comm_create(void *active, int num_active, int total, photon_coll_comm *c);

/* Runs a prepared collective and frees the request. Its `local` appears as a local id when `out`
 * is filled. op points to a photon_coll_op. `in` is copied, and may be NULL to mean `out`. */
int photon_collective_join(photon_rid request, void *in, void *out, int count,
                           photon_datatype datatype, void *op);

/* ---- Devices ---- */

/* Points *dev_name at the name of the device, which the library owns. */
int photon_get_dev_name(char **dev_name);

/* ---- Datagrams. They may be lost or reordered, but are never torn. ----
 *
 * An address whose global.prefix is 0 is that of the rank global.proc_id. Any other is a multicast
 * group's. If its first byte is from 224 to 239, as in IPv4, only the first four count.
 * af is AF_UNSPEC, AF_INET or AF_INET6, and makes no difference. flags is not read. */

/* Sends a copy of up to photon_max_datagram() bytes of any memory, without waiting for addr. The request is
 * complete at once, and a test or a wait frees it. With NULL there is none. */
int photon_send(photonAddr addr, void *ptr, uint64_t size, int flags, photon_rid *request);

/* Looks for the oldest datagram from the rank addr, or to the group addr, or with NULL for any. If
 * there is one, status has its sender's address, its size, and a request for photon_recv, and no other
 * probe finds it. It returns PHOTON_ERROR_RESOURCE while 1,024 such requests are open. */
int photon_probe(photonAddr addr, int *flag, photonStatus status);

/* Copies that datagram into `size` bytes of any memory, and frees the request, unless they are too
 * few. With NULL and 0 it throws the datagram away. */
int photon_recv(photon_rid request, void *ptr, uint64_t size, int flags);

/* Join and leave a group; no other rank takes part. This rank's own address needs neither. */
int photon_register_addr(photonAddr addr, int af);
int photon_unregister_addr(photonAddr addr, int af);

/* The address at which this rank gets datagrams. */
int photon_get_dev_addr(int af, photonAddr addr);

#ifdef __cplusplus
}
#endif

#endif
