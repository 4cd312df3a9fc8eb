/* Preloaded, it gives any verbs device the limits of other drivers: Omni-Path's, which grants no inline
 * bytes and yet succeeds, and Broadcom's, whose card takes no receive without an entry. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

static struct ibv_context_ops real;

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    for (*bad = first; *bad; *bad = (*bad)->next)
        if ((*bad)->send_flags & IBV_SEND_INLINE) return EINVAL;
    return real.post_send(pair, first, bad);
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
    *bad = first;
    for (struct ibv_recv_wr *each = first; each; each = each->next)
        if (each->num_sge == 0) return EINVAL;
    return real.post_srq_recv(queue, first, bad);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    __typeof__(ibv_open_device) *next = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
    struct ibv_context *context = next(device);
    if (context) {
        real = context->ops;
        context->ops.post_send = post_send;
        context->ops.post_srq_recv = post_srq_recv;
    }
    return context;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    __typeof__(ibv_create_qp) *next = dlvsym(RTLD_NEXT, "ibv_create_qp", "IBVERBS_1.1");
    wanted->cap.max_inline_data = 0;
    struct ibv_qp *pair = next(domain, wanted);
    wanted->cap.max_inline_data = 0;
    return pair;
}
