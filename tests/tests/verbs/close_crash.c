/* Shows a crash of libfabric's verbs;ofi_rxm, and uses nothing but libfabric.
 *
 * One endpoint sends to another, which is closed before it has been polled again. rxm_close_conn
 * frees the connection's endpoint, and then handles the completions that are left. The one of our
 * message makes it post a receive on the freed endpoint. A peer that exits runs the same code.
 *
 * It exits with 0 if FI_OFI_RXM_USE_SRX=1, since receives are then posted on a shared queue.
 */
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) check(#call, call)

static long check(const char* call, long code) {
    if (code >= 0 || code == -FI_EAGAIN) return code;
    fprintf(stderr, "%s: %s\n", call, fi_strerror(-code));
    exit(2);
}

struct end {
    struct fid_ep* endpoint;
    struct fid_cq* queue;
    fi_addr_t address;
};

static struct end open_end(struct fid_domain* domain, struct fi_info* info, struct fid_av* table) {
    struct end end;
    struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_CONTEXT};
    char name[128];
    size_t length = sizeof name;
    CHECK(fi_cq_open(domain, &attributes, &end.queue, NULL));
    CHECK(fi_endpoint(domain, info, &end.endpoint, NULL));
    CHECK(fi_ep_bind(end.endpoint, &table->fid, 0));
    CHECK(fi_ep_bind(end.endpoint, &end.queue->fid, FI_SEND | FI_RECV));
    CHECK(fi_enable(end.endpoint));
    CHECK(fi_getname(&end.endpoint->fid, name, &length));
    CHECK(fi_av_insert(table, name, 1, &end.address, 0, NULL));
    return end;
}

/* Polls once, and returns whether an operation has completed. */
static int has_completed(struct end* end) {
    struct fi_cq_entry entry;
    return CHECK(fi_cq_read(end->queue, &entry, 1)) == 1;
}

int main(void) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup("verbs;ofi_rxm");
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));

    struct fid_fabric* fabric;
    struct fid_domain* domain;
    struct fid_av* table;
    struct fi_av_attr attributes = {.count = 2};
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_av_open(domain, &attributes, &table, NULL));
    struct end sender = open_end(domain, info, table), receiver = open_end(domain, info, table);

    /* The first message makes the connection. */
    char byte = 0;
    while (CHECK(fi_send(sender.endpoint, &byte, 1, NULL, receiver.address, NULL)) == -FI_EAGAIN) {
        has_completed(&sender), has_completed(&receiver);
    }
    CHECK(fi_recv(receiver.endpoint, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL));
    while (!has_completed(&receiver)) {}
    while (!has_completed(&sender)) {}

    while (CHECK(fi_send(sender.endpoint, &byte, 1, NULL, receiver.address, NULL)) == -FI_EAGAIN) {}
    while (!has_completed(&sender)) {}
    puts("closing"), fflush(stdout);
    CHECK(fi_close(&receiver.endpoint->fid));
    puts("closed");
    return 0;
}
