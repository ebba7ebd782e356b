// A stand-in for libfabric.so.1 that passes its calls to the real one, REAL_LIBFABRIC, and behaves
// as providers that we do not have. A broken rule aborts the process.
//
// FABRIC_STRICT=1     Demands every registration mode and a context, limits lengths and queues,
//                     rejects some posts with FI_EAGAIN, and lets sends overtake each other.
//                     Like verbs, it registers only memory that is writable.
// FABRIC_DELAY_MS=n   Holds back the RMA and atomics of each queue's first endpoint.
// FABRIC_CLOSE_AT=n   Closes that endpoint under its n-th operation.
// FABRIC_ADAPTERS=n   Offers tcp on loopback as n adapters of a provider that is named "standin".
// FABRIC_CUT_OFF=n    The n-th endpoint of the process never connects, and so gives FI_EAGAIN.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define DEMAND(rule) \
    ((rule) ? (void)0 : (fprintf(stderr, "the stand-in's rule is broken: %s\n", #rule), abort()))
#define REAL(name) ((__typeof__(&name))dlsym(real_library, #name))

enum { MAX_MESSAGE = 20000, DEPTH = 8, SCRIBBLE = 0x5a };
// A strict key has its region's address in these bits, and a serial number above them.
static const uint64_t ADDRESS_BITS = (1ULL << 48) - 1;
static const int MR_MODES =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

static void* real_library;
static char real_provider[64];
static bool is_strict;
static long delay_ms, close_at, adapters, cut_off;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

// Tests read and write these counters through dlsym.
_Atomic long fabric_open_objects, fabric_shared_contexts, fabric_endpoints_used;
// The bytes that are registered, the limit on that, and the most operations held back at once.
_Atomic long fabric_locked_bytes, fabric_max_locked_bytes = LONG_MAX, fabric_most_held;
// How many endpoints have read more than a word at once.
_Atomic long fabric_bulk_readers;
// Counts down with each step of a set-up, and fails the one that makes it 0.
_Atomic long fabric_steps_to_failure;

static long setting(const char* name) { return getenv(name) ? atol(getenv(name)) : 0; }
static bool fails(void) { return fabric_steps_to_failure > 0 && --fabric_steps_to_failure == 0; }

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

__attribute__((constructor)) static void load(void) {
    DEMAND((real_library = dlopen(REAL_LIBFABRIC, RTLD_NOW)));
    is_strict = setting("FABRIC_STRICT");
    delay_ms = setting("FABRIC_DELAY_MS");
    close_at = setting("FABRIC_CLOSE_AT");
    adapters = setting("FABRIC_ADAPTERS");
    cut_off = setting("FABRIC_CUT_OFF");
}

// One of the provider's objects, with some of its tables replaced.
struct hook {
    struct fi_ops ops;
    struct fi_ops* real_ops;
    struct fi_ops_fabric fabric, *real_fabric;
    struct fi_ops_domain domain, *real_domain;
    struct fi_ops_mr mr, *real_mr;
    struct fi_ops_cq cq, *real_cq;
    struct endpoint* endpoints;  // those of a completion queue
};

static struct hook* hook_of(struct fid* fid) { return (struct hook*)fid->ops; }

static int close_hooked(struct fid* fid) {
    struct hook* hook = hook_of(fid);
    DEMAND(!hook->endpoints);
    fabric_shared_contexts -= fid->fclass == FI_CLASS_STX_CTX;
    fid->ops = hook->real_ops;
    DEMAND(fi_close(fid) == 0);
    fabric_open_objects--;
    free(hook);
    return 0;
}

static struct hook* add_hook(struct fid* fid) {
    struct hook* hook = calloc(1, sizeof *hook);
    hook->ops = *(hook->real_ops = fid->ops);
    hook->ops.close = close_hooked;
    fid->ops = &hook->ops;
    fabric_open_objects++;
    return hook;
}

enum verb { SEND, RECV, WRITE, READ, ATOMIC, FETCH, COMPARE };

struct operation {
    struct operation* next;
    enum verb verb;
    long due_ms;
    uint64_t flags;
    fi_addr_t peer;
    void* context;
    struct iovec local;
    struct fi_rma_iov remote;
    enum fi_datatype datatype;
    enum fi_op op;
    struct fi_ioc compare, result;
};

struct endpoint {
    struct fid_ep proxy, *real;
    struct endpoint* next;
    struct hook* queue;
    struct operation* held;
    bool is_first, is_cut_off, is_bulk_reader;
    long regions, accesses;
};

struct region {
    struct fid_mr proxy, *real;
    char *start, *end;
    uint64_t access, key;
    struct endpoint* endpoint;
    bool is_enabled;
};

static ssize_t forward(struct fid_ep* ep, struct operation* it) {
    struct fi_msg plain = {&it->local, NULL, 1, it->peer, it->context, 0};
    struct fi_msg_rma rma = {&it->local, NULL, 1, it->peer, &it->remote, 1, it->context, 0};
    struct fi_ioc operand = {it->local.iov_base, 1};
    struct fi_rma_ioc word = {it->remote.addr, 1, it->remote.key};
    struct fi_msg_atomic atomic = {&operand, NULL,         1,      it->peer,    &word,
                                   1,        it->datatype, it->op, it->context, 0};
    switch (it->verb) {
        case SEND: return fi_sendmsg(ep, &plain, it->flags);
        case RECV: return fi_recvmsg(ep, &plain, it->flags);
        case WRITE: return fi_writemsg(ep, &rma, it->flags);
        case READ: return fi_readmsg(ep, &rma, it->flags);
        case ATOMIC: return fi_atomicmsg(ep, &atomic, it->flags);
        case FETCH: return fi_fetch_atomicmsg(ep, &atomic, &it->result, NULL, 1, it->flags);
        default:
            return fi_compare_atomicmsg(ep, &atomic, &it->compare, NULL, 1, &it->result, NULL, 1,
                                        it->flags);
    }
}

static void check_local(struct fid_ep* ep, void** desc, void* start, size_t len, uint64_t access) {
    if (!is_strict) return;
    DEMAND(desc && *desc);
    struct region* region = *desc;
    DEMAND(region->is_enabled && &region->endpoint->proxy == ep);
    DEMAND(region->start <= (char*)start && (char*)start + len <= region->end);
    DEMAND((region->access & access) == access && len <= MAX_MESSAGE);
}

static ssize_t post(struct fid_ep* proxy, struct operation it) {
    struct endpoint* ep = (struct endpoint*)proxy;
    bool is_access = it.verb >= WRITE;
    if (ep->is_cut_off || (is_strict && random() % 8 == 0)) return -FI_EAGAIN;
    if (it.verb == READ && it.local.iov_len > 8 && !ep->is_bulk_reader) {
        ep->is_bulk_reader = true;
        fabric_bulk_readers++;
    }
    if (is_strict) {
        memset(it.context, SCRIBBLE, sizeof(struct fi_context2));
        it.remote.addr -= it.remote.key & ADDRESS_BITS;
    }
    pthread_mutex_lock(&mutex);
    fabric_endpoints_used += is_access && ep->accesses == 0;
    if ((ep->accesses += is_access) == close_at && is_access && ep->is_first) {
        fi_close(&ep->real->fid);
        ep->real = NULL;
    }
    bool is_delayed = is_access && ep->is_first && delay_ms > 0;
    ssize_t code = 0;
    if (!ep->real) {
        code = ep->accesses > close_at ? -FI_EOPBADSTATE : 0;
    } else if (is_delayed || (is_strict && it.verb == SEND && random() % 8 == 0)) {
        struct operation** last = &ep->held;
        long held = 1;
        for (; *last; last = &(*last)->next) held++;
        if (held > fabric_most_held) fabric_most_held = held;
        it.due_ms = is_delayed ? now_ms() + delay_ms : 0;
        *last = memcpy(malloc(sizeof it), &it, sizeof it);
    } else {
        code = forward(ep->real, &it);
    }
    pthread_mutex_unlock(&mutex);
    return code;
}

static ssize_t read_queue(struct fid_cq* cq, void* entries, size_t count) {
    struct hook* hook = hook_of(&cq->fid);
    pthread_mutex_lock(&mutex);
    for (struct endpoint* ep = hook->endpoints; ep; ep = ep->next) {
        struct operation* it;
        while (ep->real && (it = ep->held) && it->due_ms <= now_ms() && !forward(ep->real, it)) {
            ep->held = it->next;
            free(it);
        }
    }
    pthread_mutex_unlock(&mutex);
    ssize_t read = hook->real_cq->read(cq, entries, count);
    for (ssize_t i = 0; is_strict && i < read; i++) {
        unsigned char* context = ((struct fi_cq_msg_entry*)entries)[i].op_context;
        for (size_t at = 0; at < sizeof(struct fi_context2); at++) DEMAND(context[at] == SCRIBBLE);
    }
    return read;
}

#define MESSAGE(name, type, kind, access, ...)                                              \
    static ssize_t name(struct fid_ep* ep, const struct type* m, uint64_t flags) {          \
        check_local(ep, m->desc, m->msg_iov->iov_base, m->msg_iov->iov_len, access);        \
        return post(ep, (struct operation){.verb = kind, .flags = flags, .peer = m->addr,   \
                                           .context = m->context, .local = *m->msg_iov,     \
                                           __VA_ARGS__});                                   \
    }
MESSAGE(send_plain, fi_msg, SEND, FI_SEND)
MESSAGE(receive_plain, fi_msg, RECV, FI_RECV)
MESSAGE(write_remote, fi_msg_rma, WRITE, FI_WRITE, .remote = *m->rma_iov)
MESSAGE(read_remote, fi_msg_rma, READ, FI_READ, .remote = *m->rma_iov)

static ssize_t compare(struct fid_ep* ep, const struct fi_msg_atomic* m,
                       const struct fi_ioc* expected, void** expected_desc, size_t compares,
                       struct fi_ioc* result, void** result_desc, size_t results, uint64_t flags) {
    struct operation it = {.verb = compares ? COMPARE : results ? FETCH : ATOMIC, .flags = flags,
                           .peer = m->addr, .context = m->context, .local = {m->msg_iov->addr, 8},
                           .remote = {m->rma_iov->addr, 0, m->rma_iov->key},
                           .datatype = m->datatype, .op = m->op};
    check_local(ep, m->desc, m->msg_iov->addr, 8, FI_WRITE);
    if (compares) check_local(ep, expected_desc, (it.compare = *expected).addr, 8, FI_WRITE);
    if (results) check_local(ep, result_desc, (it.result = *result).addr, 8, FI_READ);
    return post(ep, it);
}

static ssize_t fetch(struct fid_ep* ep, const struct fi_msg_atomic* m, struct fi_ioc* result,
                     void** desc, size_t results, uint64_t flags) {
    return compare(ep, m, NULL, NULL, 0, result, desc, results, flags);
}

static ssize_t update(struct fid_ep* ep, const struct fi_msg_atomic* m, uint64_t flags) {
    return fetch(ep, m, NULL, NULL, 0, flags);
}

#define REAL_EP(proxy) (((struct endpoint*)(proxy))->real)
#define IS_VALID(name)                                                                       \
    static int name(struct fid_ep* ep, enum fi_datatype type, enum fi_op op, size_t* most) { \
        return REAL_EP(ep)->atomic->name(REAL_EP(ep), type, op, most);                       \
    }
IS_VALID(writevalid)
IS_VALID(readwritevalid)
IS_VALID(compwritevalid)

static int get_name(struct fid* ep, void* name, size_t* len) {
    return fi_getname(&REAL_EP(ep)->fid, name, len);
}

static int bind_endpoint(struct fid* fid, struct fid* other, uint64_t flags) {
    struct endpoint* ep = (struct endpoint*)fid;
    if (fails()) return -FI_ENOMEM;
    if (other->fclass == FI_CLASS_CQ) {
        ep->queue = hook_of(other);
        ep->is_first = !(ep->next = ep->queue->endpoints);
        ep->queue->endpoints = ep;
    }
    return fi_ep_bind(ep->real, other, flags);
}

static int control_endpoint(struct fid* fid, int command, void* argument) {
    return fails() ? -FI_ENOMEM : fi_control(&REAL_EP(fid)->fid, command, argument);
}

static int close_endpoint(struct fid* fid) {
    struct endpoint *ep = (struct endpoint*)fid, **place = ep->queue ? &ep->queue->endpoints : NULL;
    DEMAND(ep->regions == 0);
    while (place && *place != ep) place = &(*place)->next;
    if (place) *place = ep->next;
    if (ep->real) DEMAND(fi_close(&ep->real->fid) == 0);
    for (struct operation *it = ep->held, *next; it; it = next) next = it->next, free(it);
    fabric_open_objects--;
    free(ep);
    return 0;
}

static void set_name(char** name, const char* text) {
    free(*name);
    *name = strdup(text);
}

// Returns the hints for the real provider, without the stand-in's extra requirements.
static struct fi_info* relaxed(const struct fi_info* info) {
    struct fi_info* copy = REAL(fi_dupinfo)(info);
    if (is_strict) {
        copy->domain_attr->mr_mode = 0;
        copy->tx_attr->size = 256;
    }
    if (adapters) {
        set_name(&copy->fabric_attr->prov_name, real_provider);
        set_name(&copy->domain_attr->name, "lo");
    }
    return copy;
}

static int open_endpoint(struct fid_domain* domain, struct fi_info* info, struct fid_ep** out, void* context) {
    static struct fi_ops ops = {.close = close_endpoint, .bind = bind_endpoint, .control = control_endpoint};
    static struct fi_ops_cm cm = {.getname = get_name};
    static struct fi_ops_msg msg = {.sendmsg = send_plain, .recvmsg = receive_plain};
    static struct fi_ops_rma rma = {.writemsg = write_remote, .readmsg = read_remote};
    static struct fi_ops_atomic atomic = {
        .writemsg = update,       .readwritemsg = fetch,            .compwritemsg = compare,
        .writevalid = writevalid, .readwritevalid = readwritevalid, .compwritevalid = compwritevalid};
    if (fails()) return -FI_ENOMEM;
    static _Atomic long opened;
    struct endpoint* ep = calloc(1, sizeof *ep);
    ep->is_cut_off = ++opened == cut_off;
    struct fi_info* real = relaxed(info);
    DEMAND(hook_of(&domain->fid)->real_domain->endpoint(domain, real, &ep->real, context) == 0);
    REAL(fi_freeinfo)(real);
    ep->proxy = (struct fid_ep){
        .fid = {FI_CLASS_EP, context, &ops}, .cm = &cm, .msg = &msg, .rma = &rma, .atomic = &atomic};
    fabric_open_objects++;
    *out = &ep->proxy;
    return 0;
}

static int bind_region(struct fid* fid, struct fid* ep, uint64_t flags) {
    DEMAND(is_strict && ep->fclass == FI_CLASS_EP && flags == 0);
    if (fails()) return -FI_ENOMEM;
    (((struct region*)fid)->endpoint = (struct endpoint*)ep)->regions++;
    return 0;
}

static int enable_region(struct fid* fid, int command, void* argument) {
    struct region* region = (struct region*)fid;
    DEMAND(command == FI_ENABLE && !argument && region->endpoint);
    region->is_enabled = true;
    region->proxy.key = region->key;
    return 0;
}

static int close_region(struct fid* fid) {
    struct region* region = (struct region*)fid;
    if (region->real) DEMAND(fi_close(&region->real->fid) == 0);
    if (region->endpoint) region->endpoint->regions--;
    fabric_locked_bytes -= region->end - region->start;
    fabric_open_objects--;
    free(region);
    return 0;
}

// A kernel before 5.14 cannot tell, and then everything passes.
static bool is_writable(const void* address) {
    static char writable;
    uintptr_t mask = getpagesize() - 1;
    return !madvise((void*)((uintptr_t)address & ~mask), 1, MADV_POPULATE_WRITE) ||
           madvise((void*)((uintptr_t)&writable & ~mask), 1, MADV_POPULATE_WRITE);
}

static int open_region(struct fid* domain, const void* start, size_t len, uint64_t access,
                       uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr** out, void* context) {
    static struct fi_ops ops = {.close = close_region, .bind = bind_region, .control = enable_region};
    static _Atomic uint64_t serial;
    DEMAND(len > 0);
    if (fails() || fabric_locked_bytes + (long)len > fabric_max_locked_bytes) return -FI_ENOMEM;
    if (is_strict && !is_writable(start)) return -FI_EFAULT;
    if (is_strict) key = (serial++ % 0x7fff) << 48 | (uintptr_t)start;
    fabric_locked_bytes += len;
    struct region* region = calloc(1, sizeof *region);
    *region = (struct region){{{FI_CLASS_MR, context, &ops}, region, is_strict ? FI_KEY_NOTAVAIL : key},
                              .start = (char*)start, .end = (char*)start + len, .access = access, .key = key};
    if (access & FI_REMOTE_READ) {
        DEMAND(!hook_of(domain)->real_mr->reg(domain, start, len, access, offset, key, flags, &region->real, context));
    }
    fabric_open_objects++;
    *out = &region->proxy;
    return 0;
}

static int open_queue(struct fid_domain* domain, struct fi_cq_attr* attr, struct fid_cq** cq, void* context) {
    if (fails()) return -FI_ENOMEM;
    if (is_strict && attr->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    DEMAND(hook_of(&domain->fid)->real_domain->cq_open(domain, attr, cq, context) == 0);
    struct hook* hook = add_hook(&(*cq)->fid);
    hook->cq = *(hook->real_cq = (*cq)->ops);
    hook->cq.read = read_queue;
    (*cq)->ops = &hook->cq;
    return 0;
}

static int open_table(struct fid_domain* domain, struct fi_av_attr* attr, struct fid_av** av, void* context) {
    if (fails()) return -FI_ENOMEM;
    DEMAND(hook_of(&domain->fid)->real_domain->av_open(domain, attr, av, context) == 0);
    add_hook(&(*av)->fid);
    return 0;
}

static int open_shared(struct fid_domain* domain, struct fi_tx_attr* attr, struct fid_stx** stx, void* context) {
    if (fails()) return -FI_ENOMEM;
    struct fi_tx_attr real = *attr;
    real.size = is_strict ? 256 : real.size;
    DEMAND(hook_of(&domain->fid)->real_domain->stx_ctx(domain, &real, stx, context) == 0);
    add_hook(&(*stx)->fid);
    fabric_shared_contexts++;
    return 0;
}

static int open_domain(struct fid_fabric* fabric, struct fi_info* info, struct fid_domain** domain, void* context) {
    if (fails()) return -FI_ENOMEM;
    struct fi_info* real = relaxed(info);
    DEMAND(hook_of(&fabric->fid)->real_fabric->domain(fabric, real, domain, context) == 0);
    REAL(fi_freeinfo)(real);
    struct hook* hook = add_hook(&(*domain)->fid);
    hook->domain = *(hook->real_domain = (*domain)->ops);
    hook->domain.av_open = open_table;
    hook->domain.cq_open = open_queue;
    hook->domain.endpoint = open_endpoint;
    hook->domain.stx_ctx = open_shared;
    hook->real_mr = (*domain)->mr;
    hook->mr.reg = open_region;
    (*domain)->ops = &hook->domain;
    (*domain)->mr = &hook->mr;
    return 0;
}

int fi_fabric(struct fi_fabric_attr* attr, struct fid_fabric** fabric, void* context) {
    if (fails()) return -FI_ENOMEM;
    struct fi_fabric_attr real = *attr;
    if (adapters) real.prov_name = real_provider;
    DEMAND(REAL(fi_fabric)(&real, fabric, context) == 0);
    struct hook* hook = add_hook(&(*fabric)->fid);
    hook->fabric = *(hook->real_fabric = (*fabric)->ops);
    hook->fabric.domain = open_domain;
    (*fabric)->ops = &hook->fabric;
    return 0;
}

static bool is_on_loopback(const struct fi_info* info) {
    const struct sockaddr_in* address = info->src_addr;
    return address && address->sin_family == AF_INET && address->sin_addr.s_addr == htonl(INADDR_LOOPBACK);
}

// Frees `all`, and returns its entry for loopback as a list of adapters.
static struct fi_info* as_adapters(struct fi_info* all) {
    struct fi_info *loopback = all, *list = NULL;
    while (loopback && !is_on_loopback(loopback)) loopback = loopback->next;
    DEMAND(loopback);
    snprintf(real_provider, sizeof real_provider, "%s", loopback->fabric_attr->prov_name);
    for (long index = 0; index < adapters; index++) {
        struct fi_info* adapter = REAL(fi_dupinfo)(loopback);
        set_name(&adapter->fabric_attr->prov_name, "standin");
        set_name(&adapter->domain_attr->name, (char[]){'a' + index, 0});
        adapter->next = list;
        list = adapter;
    }
    REAL(fi_freeinfo)(all);
    return list;
}

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
               const struct fi_info* hints, struct fi_info** found) {
    bool is_met = (hints->domain_attr->mr_mode & MR_MODES) == MR_MODES && hints->mode & FI_CONTEXT2;
    if (is_strict && !is_met) return -FI_ENODATA;
    int code = REAL(fi_getinfo)(version, node, service, flags, hints, found);
    if (adapters && !code) *found = as_adapters(*found);
    for (struct fi_info* info = code ? NULL : *found; info && is_strict; info = info->next) {
        info->mode |= FI_CONTEXT2;
        info->domain_attr->mr_mode = MR_MODES;
        info->ep_attr->max_msg_size = MAX_MESSAGE;
        info->tx_attr->size = DEPTH;
    }
    return code;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }
struct fi_info* fi_dupinfo(const struct fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info* info) { REAL(fi_freeinfo)(info); }
const char* fi_strerror(int code) { return REAL(fi_strerror)(code); }
