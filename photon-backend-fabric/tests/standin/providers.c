/* What the library exports, and what each provider says of itself. */
#include "standin.h"

#include <stdarg.h>
#include <unistd.h>

#define RMA (FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define REACH (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CAPS (RMA | REACH | FI_MSG | FI_SEND | FI_RECV)
#define CARD_KEYS (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

static const struct profile profiles[] = {
    {EFA, "efa", "efa-direct", "rdmap%ds0-rdm", .cards = 1, .gigabits = 100, .address_format = FI_ADDR_EFA,
     .caps = CAPS, .mode = FI_CONTEXT2, .mr_mode = CARD_KEYS, .key_size = 4, .cq_data_size = 4,
     .inject_size = 32, .max_msg_size = 1 << 30, .queue_size = 4096, .direct = true},
    {EFA, "efa", "efa", "rdmap%ds0-rdm", .cards = 1, .gigabits = 100, .address_format = FI_ADDR_EFA,
     .caps = CAPS | FI_ATOMIC, .mr_mode = CARD_KEYS, .key_size = 4, .cq_data_size = 4,
     .inject_size = 4096, .max_msg_size = SIZE_MAX, .queue_size = 4096},
    {CXI, "cxi", "cxi", "cxi%d", .cards = 4, .gigabits = 200, .address_format = FI_ADDR_CXI,
     .caps = CAPS | FI_ATOMIC, .mr_mode = FI_MR_ALLOCATED | FI_MR_ENDPOINT, .key_size = 4, .cq_data_size = 8,
     .inject_size = 192, .max_msg_size = UINT32_MAX, .queue_size = 1024, .ordered_size = SIZE_MAX},
    {OPX, "opx", "OPX-100", "ib%d", .cards = 1, .gigabits = 100, .address_format = FI_ADDR_OPX,
     .caps = CAPS | FI_ATOMIC, .mode = FI_CONTEXT2 | FI_ASYNC_IOV, .key_size = 8, .cq_data_size = 4,
     .inject_size = 16, .max_msg_size = SIZE_MAX, .queue_size = SIZE_MAX},
    {PSM3, "psm3", "IB/OPA-0xfe80000000000000", "hfi1_%d", .cards = 1, .gigabits = 100, .address_format = FI_ADDR_PSMX3,
     .caps = CAPS | FI_ATOMIC, .key_size = 8, .cq_data_size = 8,
     .inject_size = 64, .max_msg_size = (1ull << 32) - 4096, .queue_size = SIZE_MAX, .ordered_size = 4096},
};
enum { PROFILES = sizeof profiles / sizeof *profiles };

struct variables variables;
struct counts counts;

pthread_mutex_t *lock(void)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    return &mutex;
}

void unlock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

void breach(const char *who, const char *format, ...)
{
    char what[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    fprintf(stderr, "libfabric stand-in, %s: %s\n", who, what);
    _exit(70);
}

uint64_t standin_count(const char *name)
{
    LOCKED;
#define TELL(from, field) if (!strcmp(name, #field)) return from.field
    TELL(counts, registrations);
    TELL(counts, small_keys);
    TELL(counts, ignored_descriptors);
    TELL(counts, reordered);
    TELL(counts, crossings);
    TELL(variables, connect_timeout);
    TELL(variables, fork_safe);
    TELL(variables, unsolicited_writes);
    breach("standin_count", "nothing is called %s", name);
}

const struct profile *profile_of(const char *fabric)
{
    for (int index = 0; index < PROFILES; index++)
        if (!strcmp(profiles[index].fabric, fabric))
            return &profiles[index];
    breach(fabric, "there is no such fabric");
}

static long number(const char *variable, long otherwise)
{
    const char *text = getenv(variable);
    return text ? atol(text) : otherwise;
}

static void read_variables(void)
{
    variables.fork_safe = number("FI_EFA_FORK_SAFE", 0);
    variables.unsolicited_writes = number("FI_EFA_USE_UNSOLICITED_WRITE_RECV", 1);
    variables.connect_timeout = number("FI_PSM3_CONN_TIMEOUT", 10);
    variables.registrations = number("FABRIC_STANDIN_REGISTRATIONS", 1024);
    if (variables.fork_safe && number("FI_EFA_USE_HUGE_PAGE", 0))
        breach("efa", "it aborts if FI_EFA_FORK_SAFE and FI_EFA_USE_HUGE_PAGE are both set");
}

struct card {
    struct fid_nic nic;
    struct fi_device_attr device;
    struct fi_bus_attr bus;
    struct fi_link_attr link;
    char name[32];
};

static int close_card(struct fid *fid)
{
    free(fid);
    return 0;
}

static struct fid_nic *copy_card(const struct card *original)
{
    struct card *card = NEW(struct card);
    *card = *original;
    card->nic.device_attr = &card->device;
    card->nic.bus_attr = &card->bus;
    card->nic.link_attr = &card->link;
    card->device.name = card->name;
    return &card->nic;
}

static int control_card(struct fid *fid, int command, void *copy)
{
    if (command != FI_DUP)
        return -FI_ENOSYS;
    *(struct fid_nic **)copy = copy_card((struct card *)fid);
    return 0;
}

static bool matches(const struct profile *profile, const struct fi_info *hints)
{
    const char *listed = getenv("FABRIC_STANDIN_PROVIDERS"), *named = hints->fabric_attr->prov_name;
    uint64_t order = profile->ordered_size ? FI_ORDER_RMA_WAW : 0;
    /* opx states FI_ASYNC_IOV whether or not the caller has offered it. */
    return (!listed || strstr(listed, profile->name)) && (!named || !strcasecmp(named, profile->name))
        && (hints->ep_attr->type == FI_EP_RDM || hints->ep_attr->type == FI_EP_UNSPEC)
        && !(hints->caps & ~profile->caps) && !(profile->mode & ~(hints->mode | FI_ASYNC_IOV))
        && !(profile->mr_mode & ~hints->domain_attr->mr_mode)
        && !((hints->tx_attr->msg_order | hints->rx_attr->msg_order) & ~order);
}

static struct fi_info *describe(const struct profile *profile, int index, const struct fi_info *hints)
{
    static struct fi_ops card_calls = {sizeof card_calls, .close = close_card, .control = control_card};
    struct card card = {
        .nic.fid = {.fclass = FI_CLASS_NIC, .ops = &card_calls},
        .bus = {FI_BUS_PCI, .attr.pci = {.bus_id = 0xc1 + 0x10 * index}},
        .link = {.speed = profile->gigabits * 1000000000, .state = FI_LINK_UP},
    };
    snprintf(card.name, sizeof card.name, profile->domain, index);

    struct fi_info *info = fi_dupinfo(NULL);
    info->nic = copy_card(&card);
    info->caps = hints->caps | ((hints->caps & REACH) == FI_REMOTE_COMM ? 0 : REACH);
    info->mode = profile->mode;
    info->addr_format = profile->address_format;
    info->tx_attr->op_flags = hints->tx_attr->op_flags;
    info->tx_attr->msg_order = hints->tx_attr->msg_order;
    info->rx_attr->msg_order = hints->rx_attr->msg_order;
    info->tx_attr->inject_size = profile->inject_size;
    info->tx_attr->size = info->rx_attr->size = profile->queue_size;
    info->tx_attr->iov_limit = info->tx_attr->rma_iov_limit = 1;
    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = profile->max_msg_size;
    info->ep_attr->max_order_waw_size = profile->ordered_size;
    info->domain_attr->name = strdup(card.name);
    info->domain_attr->threading = FI_THREAD_DOMAIN;
    info->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    info->domain_attr->mr_mode = profile->mr_mode;
    info->domain_attr->mr_key_size = profile->key_size;
    info->domain_attr->cq_data_size = profile->cq_data_size;
    info->fabric_attr->name = strdup(profile->fabric);
    info->fabric_attr->prov_name = strdup(profile->name);
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variables);
    struct fi_info **last = list;
    *list = NULL;
    for (int index = 0; hints && index < PROFILES; index++)
        for (int card = 0; matches(&profiles[index], hints) && card < profiles[index].cards; card++) {
            *last = describe(&profiles[index], card, hints);
            last = &(*last)->next;
        }
    return *list ? 0 : -FI_ENODATA;
}

uint32_t fi_version(void)
{
    return FI_VERSION(2, 6);
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return ((typeof(&fi_dupinfo))real("fi_dupinfo", "FABRIC_1.3"))(info);
}

void fi_freeinfo(struct fi_info *info)
{
    ((typeof(&fi_freeinfo))real("fi_freeinfo", "FABRIC_1.3"))(info);
}

const char *fi_strerror(int code)
{
    return ((typeof(&fi_strerror))real("fi_strerror", "FABRIC_1.0"))(code);
}
