/*
 * behaviour NAME checks one thing that a ConnectX does and the C tools do not try. With no name it
 * lists the names. It uses none of this project's Go, so it judges only the model.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#include "fixture.h"

static void post(struct ibv_qp *qp, struct ibv_send_wr wr, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)memory, length, mr->lkey };
	struct ibv_send_wr *bad;

	wr.sg_list = &sge;
	wr.num_sge = length > 0;
	wr.send_flags |= IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(qp, &wr, &bad));
}

static enum ibv_wc_status status_of(struct ibv_qp *qp, struct ibv_send_wr wr, uint32_t length)
{
	post(qp, wr, length);
	return next_completion().status;
}

static struct ibv_send_wr write_to(void *address, uint32_t key)
{
	return (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)address, key } };
}

static const struct ibv_send_wr plain_send = { .opcode = IBV_WR_SEND };
static char *const landing = memory + 4096;

static void post_receive(struct ibv_qp *qp, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)landing, length, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

static enum ibv_event_type next_event(void)
{
	struct ibv_async_event event;

	CHECK(!ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	return event.event_type;
}

static int move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

static bool has_notification(void)
{
	settle();
	return poll(&(struct pollfd){ channel->fd, POLLIN }, 1, 0) == 1;
}

static void take_notification(void)
{
	struct ibv_cq *notified;
	void *owner;

	CHECK(has_notification() && !ibv_get_cq_event(channel, &notified, &owner));
	ibv_ack_cq_events(notified, 1);
}

static void freed_key_is_the_next_one(void)
{
	struct ibv_mr *first = CHECK(ibv_reg_mr(pd, memory, 64, EVERYTHING));
	uint32_t key = first->rkey;

	CHECK(!ibv_dereg_mr(first));
	CHECK(CHECK(ibv_reg_mr(pd, landing, 64, EVERYTHING))->rkey == key);
}

static void registration_checks_the_pages(void)
{
	void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(!ibv_reg_mr(pd, page, 4096, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	CHECK(!ibv_dereg_mr(CHECK(ibv_reg_mr(pd, page, 4096, 0))));
	CHECK(!ibv_reg_mr(pd, memory, 64, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
	CHECK(ibv_dealloc_pd(pd) == EBUSY);
}

static void reregistration_keeps_the_key_and_moves_it(void)
{
	struct ibv_mr *moved = CHECK(ibv_reg_mr(pd, landing, 64, EVERYTHING));
	uint32_t key = moved->rkey;

	CHECK(!ibv_rereg_mr(moved, IBV_REREG_MR_CHANGE_PD, CHECK(ibv_alloc_pd(context)), NULL, 0, 0) && moved->rkey == key);
	CHECK(status_of(looped(usual_qp(IBV_QPT_RC)), write_to(landing, key), 8) == IBV_WC_REM_ACCESS_ERR);
}

static void write_past_the_end_fails_both_sides(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	CHECK(status_of(qp, write_to(memory + sizeof(memory) - 8, mr->rkey), 8) == IBV_WC_SUCCESS);
	CHECK(status_of(qp, write_to(memory + sizeof(memory) - 7, mr->rkey), 8) == IBV_WC_REM_ACCESS_ERR);
	CHECK(next_event() == IBV_EVENT_QP_ACCESS_ERR);
	CHECK(status_of(qp, write_to(landing, mr->rkey), 8) == IBV_WC_WR_FLUSH_ERR);
	post_receive(qp, 8);
	CHECK(next_completion().status == IBV_WC_WR_FLUSH_ERR);
}

static uint32_t bind(struct ibv_qp *qp, struct ibv_mw *window, struct ibv_mr *region)
{
	struct ibv_send_wr wr = {
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { window, ibv_inc_rkey(window->rkey), { region, (uintptr_t)landing, 8, IBV_ACCESS_REMOTE_WRITE } },
	};

	CHECK(status_of(qp, wr, 0) == IBV_WC_SUCCESS);
	return window->rkey = wr.bind_mw.rkey;
}

static void window_works_until_it_is_invalidated(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));
	struct ibv_mw *window = CHECK(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	uint32_t key = bind(qp, window, mr);

	strcpy(memory, "window");
	CHECK(status_of(qp, write_to(landing, key), 8) == IBV_WC_SUCCESS && !strcmp(landing, "window"));
	CHECK(status_of(looped(usual_qp(IBV_QPT_RC)), write_to(landing, key), 8) == IBV_WC_REM_ACCESS_ERR);
	CHECK(status_of(qp, (struct ibv_send_wr){ .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = key }, 0) == IBV_WC_SUCCESS);

	key = bind(qp, window, mr);
	post_receive(qp, 8);
	post(qp, (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = key }, 0);
	CHECK(next_completion().invalidated_rkey == key && next_completion().status == IBV_WC_SUCCESS);
	CHECK(status_of(qp, write_to(landing, key), 8) == IBV_WC_REM_ACCESS_ERR);
}

static void bound_window_does_not_stop_deregistration(void)
{
	struct ibv_mr *region = CHECK(ibv_reg_mr(pd, landing, 64, EVERYTHING));

	bind(looped(usual_qp(IBV_QPT_RC)), CHECK(ibv_alloc_mw(pd, IBV_MW_TYPE_2)), region);
	CHECK(!ibv_dereg_mr(region));
}

static void small_message_arrives_at_the_poll(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	for (uint32_t length = 32; length <= 33; length++) {
		memset(memory, length, length);
		post_receive(qp, 64);
		post(qp, plain_send, length);
		settle();
		CHECK((landing[0] == length) == (length > 32));
		CHECK(next_completion().byte_len == length && !memcmp(landing, memory, length));
		next_completion();
	}
}

static void small_result_arrives_at_the_poll_if_all_are_signaled(void)
{
	struct ibv_qp_init_attr attr = usual_qp(IBV_QPT_RC);
	struct ibv_send_wr add = { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = { (uintptr_t)landing, 5, 0, mr->rkey } };
	uint64_t *result = (void *)memory, *word = (void *)landing;

	for (attr.sq_sig_all = 0; attr.sq_sig_all <= 1; attr.sq_sig_all++) {
		*result = 0;
		*word = 7;
		post(looped(attr), add, 8);
		settle();
		CHECK(*word == 12 && *result == (attr.sq_sig_all ? 0 : 7));
		CHECK(next_completion().status == IBV_WC_SUCCESS && *result == 7);
	}
}

static void dmabuf_needs_no_mapping(void)
{
	int fd = memfd_create("buffer", 0);
	char got[8];

	CHECK(!ftruncate(fd, 8192));

	struct ibv_mr *buffer = CHECK(ibv_reg_dmabuf_mr(pd, 4096, 4096, 1 << 20, fd, IBV_ACCESS_LOCAL_WRITE | REMOTE));

	strcpy(memory, "dma-buf");
	CHECK(status_of(looped(usual_qp(IBV_QPT_RC)), write_to((void *)(1 << 20) + 8, buffer->rkey), 8) == IBV_WC_SUCCESS);
	CHECK(pread(fd, got, 8, 4096 + 8) == 8 && !strcmp(got, "dma-buf"));
	CHECK(!ibv_reg_dmabuf_mr(pd, 0, 4096, 0, channel->fd, 0) && errno == EINVAL);
}

static void on_demand_region_may_have_holes(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));
	struct ibv_mr *all = CHECK(ibv_reg_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE | REMOTE));

	CHECK(status_of(qp, write_to(landing, all->rkey), 8) == IBV_WC_SUCCESS);
	CHECK(status_of(qp, write_to((void *)8, all->rkey), 8) == IBV_WC_REM_ACCESS_ERR);
}

static void missing_or_short_receive_fails_the_send(void)
{
	CHECK(status_of(looped(usual_qp(IBV_QPT_RC)), plain_send, 8) == IBV_WC_RNR_RETRY_EXC_ERR);

	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	post_receive(qp, 63);
	CHECK(status_of(qp, plain_send, 64) == IBV_WC_LOC_LEN_ERR && next_completion().status == IBV_WC_REM_INV_REQ_ERR);
}

static void there_is_no_sqd(void)
{
	CHECK(move_to(looped(usual_qp(IBV_QPT_RC)), IBV_QPS_SQD) == EINVAL);
}

static void srq_raises_its_events(void)
{
	struct ibv_qp_init_attr attr = usual_qp(IBV_QPT_RC);

	attr.srq = CHECK(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1 } }));

	struct ibv_qp *qp = looped(attr);

	post_receive(qp, 64);
	post_receive(qp, 64);
	CHECK(!ibv_modify_srq(attr.srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT));
	post(qp, plain_send, 64);
	CHECK(next_event() == IBV_EVENT_SRQ_LIMIT_REACHED);
	CHECK(!move_to(qp, IBV_QPS_ERR) && next_event() == IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void arming_gives_one_event(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	post(qp, write_to(landing, mr->rkey), 8);
	CHECK(!has_notification());
	CHECK(!ibv_req_notify_cq(cq, 0)); /* the unpolled completion counts */
	take_notification();
	CHECK(!ibv_req_notify_cq(cq, 0) && !has_notification()); /* but only once */
	post(qp, write_to(landing, mr->rkey), 8);
	take_notification();
	post(qp, write_to(landing, mr->rkey), 8);
	CHECK(!ibv_req_notify_cq(cq, 1) && !has_notification());
	post_receive(qp, 64);
	post(qp, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SOLICITED }, 64);
	take_notification();
	CHECK(!has_notification());
}

static void destroy_withdraws_unread_events(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	CHECK(!ibv_req_notify_cq(cq, 0));
	CHECK(status_of(qp, write_to(landing, 0), 8) == IBV_WC_REM_ACCESS_ERR && has_notification());
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !has_notification());
	CHECK(poll(&(struct pollfd){ context->async_fd, POLLIN }, 1, 0) == 0);
}

static void full_cq_overruns(void)
{
	cq = CHECK(ibv_create_cq(context, 3, NULL, NULL, 0));

	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	for (int i = 0; i < 5; i++)
		post(qp, write_to(landing, mr->rkey), 8);
	CHECK(next_event() == IBV_EVENT_CQ_ERR && next_event() == IBV_EVENT_QP_FATAL);
}

static void resize_keeps_completions(void)
{
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));
	struct ibv_send_wr wr = write_to(landing, mr->rkey);

	for (uint64_t polled = 0; polled < 300;) {
		for (int i = 0; i < 5; i++, wr.wr_id++)
			post(qp, wr, 8);
		CHECK(ibv_resize_cq(cq, 2) == EINVAL);
		CHECK(!ibv_resize_cq(cq, polled % 2 ? 7 : 15));
		while (polled < wr.wr_id)
			CHECK(next_completion().wr_id == polled++);
	}
}

static void timestamp_tells_the_time(void)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK };
	struct ibv_cq_ex *stamped = CHECK(ibv_create_cq_ex(context, &attr));

	cq = ibv_cq_ex_to_cq(stamped);
	post(looped(usual_qp(IBV_QPT_RC)), write_to(landing, mr->rkey), 8);
	settle();
	CHECK(!ibv_start_poll(stamped, &(struct ibv_poll_cq_attr){ 0 }));
	CHECK(labs(time(NULL) - (time_t)(ibv_wc_read_completion_wallclock_ns(stamped) / 1000000000)) < 60);
}

static void multicast_reaches_members_who_can_reply(void)
{
	struct ibv_qp *sender = looped(usual_qp(IBV_QPT_UD)), *member = looped(usual_qp(IBV_QPT_UD));
	struct ibv_ah_attr address = own_address();
	bool ipv4 = address.grh.dgid.raw[0] == 0;
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND };

	address.dlid = 0xc001;
	address.grh.dgid.raw[ipv4 ? 12 : 0] = ipv4 ? 239 : 0xff;
	CHECK(!ibv_attach_mcast(member, &address.grh.dgid, address.dlid));
	post_receive(sender, 64);
	post_receive(member, 64);
	wr.wr.ud = (typeof(wr.wr.ud)){ CHECK(ibv_create_ah(pd, &address)), 0xffffff, 1 };
	post(sender, wr, 8);

	struct ibv_wc got = next_completion();

	CHECK(got.qp_num == member->qp_num && got.src_qp == sender->qp_num && got.byte_len == 48 && got.wc_flags & IBV_WC_GRH);
	CHECK(next_completion().opcode == IBV_WC_SEND);

	/* libibverbs checks the header of a unicast datagram as it makes the way back. */
	address = own_address();
	wr.wr.ud = (typeof(wr.wr.ud)){ CHECK(ibv_create_ah(pd, &address)), sender->qp_num, 1 };
	post(member, wr, 8);
	got = next_completion();
	CHECK(ibv_create_ah_from_wc(pd, &got, (struct ibv_grh *)landing, 1));
	CHECK(ibv_destroy_qp(member) == EBUSY);
}

static void thread_domain_has_its_own_register(void)
{
	struct ibv_td *domain = CHECK(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }));

	pd = CHECK(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = pd, .td = domain }));
	CHECK(status_of(looped(usual_qp(IBV_QPT_RC)), write_to(landing, mr->rkey), 8) == IBV_WC_SUCCESS);
}

static void ece_keeps_what_is_supported(void)
{
	struct ibv_qp_init_attr attr = usual_qp(IBV_QPT_RC);
	struct ibv_qp *qp = CHECK(ibv_create_qp(pd, &attr));
	struct ibv_ece offered, agreed;

	CHECK(!ibv_query_ece(qp, &offered) && offered.options);
	agreed = offered;
	agreed.options |= 0x100;
	CHECK(!ibv_set_ece(qp, &agreed));
	CHECK(!ibv_query_ece(connect_to(qp, qp->qp_num), &agreed) && agreed.options == offered.options);
}

static void stopped_peer_answers_and_dead_one_does_not(void)
{
	struct ibv_qp_init_attr attr = usual_qp(IBV_QPT_RC);
	struct ibv_qp *qp = CHECK(ibv_create_qp(pd, &attr));
	uint32_t *theirs = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t peer = fork();
	int status;

	if (peer == 0) {
		open_device();
		attr = usual_qp(IBV_QPT_RC);
		theirs[0] = connect_to(CHECK(ibv_create_qp(pd, &attr)), qp->qp_num)->qp_num;
		theirs[1] = mr->rkey;
		raise(SIGSTOP);
		exit(1);
	}
	CHECK(waitpid(peer, &status, WUNTRACED) == peer && WIFSTOPPED(status));
	post(connect_to(qp, theirs[0]), write_to(landing, theirs[1]), 8);

	enum ibv_wc_status while_stopped = next_completion().status;

	CHECK(!kill(peer, SIGKILL) && waitpid(peer, NULL, 0) == peer);
	CHECK(while_stopped == IBV_WC_SUCCESS && status_of(qp, write_to(landing, theirs[1]), 8) == IBV_WC_RETRY_EXC_ERR);
}

static void paused_nic_moves_only_when_stepped(void)
{
	long (*pause_nic)(void) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_pause"));
	long (*step)(void) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_step"));
	long (*resume)(void) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_resume"));
	long (*count)(const char *) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_count"));
	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));
	struct ibv_wc wc;

	CHECK(count("modify_qp") == 3 && count("reg_mr") == 1 && count("nothing") == -ENOENT);
	CHECK(!pause_nic());
	post(qp, write_to(landing, mr->rkey), 8);
	settle();
	CHECK(ibv_poll_cq(cq, 1, &wc) == 0 && step() == 1 && ibv_poll_cq(cq, 1, &wc) == 1);
	post(qp, write_to(landing, mr->rkey), 8);
	CHECK(!resume() && next_completion().status == IBV_WC_SUCCESS);
}

#define ROW(name) { #name, name }

static const struct {
	const char *name;
	void (*check)(void);
} checks[] = {
	ROW(freed_key_is_the_next_one),
	ROW(registration_checks_the_pages),
	ROW(reregistration_keeps_the_key_and_moves_it),
	ROW(write_past_the_end_fails_both_sides),
	ROW(window_works_until_it_is_invalidated),
	ROW(bound_window_does_not_stop_deregistration),
	ROW(small_message_arrives_at_the_poll),
	ROW(small_result_arrives_at_the_poll_if_all_are_signaled),
	ROW(dmabuf_needs_no_mapping),
	ROW(on_demand_region_may_have_holes),
	ROW(missing_or_short_receive_fails_the_send),
	ROW(there_is_no_sqd),
	ROW(srq_raises_its_events),
	ROW(arming_gives_one_event),
	ROW(destroy_withdraws_unread_events),
	ROW(full_cq_overruns),
	ROW(resize_keeps_completions),
	ROW(timestamp_tells_the_time),
	ROW(multicast_reaches_members_who_can_reply),
	ROW(thread_domain_has_its_own_register),
	ROW(ece_keeps_what_is_supported),
	ROW(stopped_peer_answers_and_dead_one_does_not),
	ROW(paused_nic_moves_only_when_stepped),
};

int main(int argc, char **argv)
{
	alarm(60);
	for (size_t i = 0; i < sizeof(checks) / sizeof(*checks); i++) {
		if (argc < 2) {
			puts(checks[i].name);
		} else if (strcmp(argv[1], checks[i].name) == 0) {
			open_device();
			checks[i].check();
			return 0;
		}
	}
	return argc >= 2;
}
