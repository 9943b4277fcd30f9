//go:build rxe || model

/* No check makes a queue pair: the connection manager only passes their numbers on. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { PATIENCE_MS = 60000, SILENCE_MS = 100, MAX_IDS = 16 };

/* The state of the check that is running. */
static struct sockaddr_in host;
static struct rdma_event_channel *dialing, *serving, *spare;
static struct rdma_cm_id *ids[MAX_IDS];
static int id_count;
static struct rdma_cm_event event; /* the last that was read */
static uint8_t event_data[256];
static jmp_buf failed;
static char failure[256];

#define EQUAL(got, want) equal(got, want, #got, __LINE__)
#define OK(call) EQUAL((call) ? errno : 0, 0)
#define FAILS(call, error) EQUAL((call) ? errno : 0, error)
#define EXPECT(channel, type, code) (next_event(channel), EQUAL(event.event, RDMA_CM_EVENT_##type), EQUAL(event.status, code))

static void equal(long got, long want, const char *what, int line)
{
	if (got == want)
		return;
	snprintf(failure, sizeof(failure), "checks.c:%d: %s is %ld, not %ld", line, what, got, want);
	longjmp(failed, 1);
}

static bool is_readable(struct rdma_event_channel *channel, int timeout_ms)
{
	struct pollfd watched = {.fd = channel->fd, .events = POLLIN};
	int ready;
	do
		ready = poll(&watched, 1, timeout_ms);
	while (ready < 0 && errno == EINTR); /* Go's runtime sends signals */
	return ready == 1;
}

static struct rdma_cm_id *keep(struct rdma_cm_id *id)
{
	ids[id_count++] = id;
	return id;
}

static void destroy(struct rdma_cm_id *id)
{
	for (int i = 0; i < id_count; i++) {
		if (ids[i] == id)
			ids[i] = NULL;
	}
	rdma_destroy_id(id);
}

static void next_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *got;
	EQUAL(is_readable(channel, PATIENCE_MS), true);
	OK(rdma_get_cm_event(channel, &got));
	event = *got;
	memset(event_data, 0xff, sizeof(event_data));
	if (event.param.conn.private_data_len) /* it lies at the same place for datagrams */
		memcpy(event_data, event.param.conn.private_data, event.param.conn.private_data_len);
	if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
		keep(event.id);
	rdma_ack_cm_event(got);
}

static void expect_data(const char *text, size_t padded_length)
{
	char want[sizeof(event_data)] = {0};
	strcpy(want, text);
	EQUAL(event.param.conn.private_data_len, padded_length);
	EQUAL(memcmp(event_data, want, padded_length), 0);
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, NULL, space));
	return keep(id);
}

/* A port is in network order. */
static int bind_to(struct rdma_cm_id *id, struct in_addr address, in_port_t port)
{
	return rdma_bind_addr(id, (struct sockaddr *)&(struct sockaddr_in){AF_INET, port, address});
}

static struct rdma_cm_id *new_listener(enum rdma_port_space space, int backlog)
{
	struct rdma_cm_id *id = new_id(serving, space);
	OK(bind_to(id, host.sin_addr, 0));
	OK(rdma_listen(id, backlog));
	return id;
}

static void resolve_address(struct rdma_cm_id *id, struct rdma_cm_id *listener)
{
	OK(rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), PATIENCE_MS));
	EXPECT(dialing, ADDR_RESOLVED, 0);
}

static struct rdma_cm_id *route(struct rdma_cm_id *id, struct rdma_cm_id *listener)
{
	resolve_address(id, listener);
	OK(rdma_resolve_route(id, PATIENCE_MS));
	EXPECT(dialing, ROUTE_RESOLVED, 0);
	return id;
}

static struct rdma_cm_id *new_dialer(struct rdma_cm_id *listener)
{
	return route(new_id(dialing, listener->ps), listener);
}

/* Each call names a new queue pair, as one that is connected already would make a connection stale. */
static struct rdma_conn_param saying(const char *text)
{
	static uint32_t last_qp = 0x700000;
	return (struct rdma_conn_param){.qp_num = ++last_qp, .private_data = text, .private_data_len = strlen(text)};
}

static void dial(struct rdma_cm_id *id)
{
	struct rdma_conn_param parameters = saying("");
	OK(rdma_connect(id, &parameters));
}

static struct rdma_cm_id *next_request(void)
{
	EXPECT(serving, CONNECT_REQUEST, 0);
	return event.id;
}

static void complete(struct rdma_cm_id *dialer, struct rdma_cm_id *request)
{
	struct rdma_conn_param parameters = saying("");
	OK(rdma_accept(request, &parameters));
	EXPECT(dialing, CONNECT_RESPONSE, 0);
	OK(rdma_establish(dialer));
	EXPECT(serving, ESTABLISHED, 0);
}

static struct ibv_qp_attr attributes(struct rdma_cm_id *id, enum ibv_qp_state state, int want_mask)
{
	struct ibv_qp_attr got = {.qp_state = state};
	int mask;
	OK(rdma_init_qp_attr(id, &got, &mask));
	EQUAL(mask, want_mask);
	return got;
}

enum { INIT_MASK = 0x39, RTR_MASK = 0x129181, RTS_MASK = 0x12e01, UD_INIT_MASK = 0x71 };

static void terms_cross_over(void)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, 0);
	struct rdma_cm_id *dialer = new_id(dialing, RDMA_PS_TCP);
	OK(rdma_set_option(dialer, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){11}, 1));
	OK(rdma_set_option(dialer, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){96}, 1));
	route(dialer, listener);
	EQUAL(attributes(dialer, IBV_QPS_RTR, INIT_MASK).qp_access_flags, 0);

	struct rdma_conn_param asked = saying("hello");
	asked.responder_resources = 2;
	asked.initiator_depth = 3;
	asked.retry_count = 200;
	asked.rnr_retry_count = 4;
	OK(rdma_set_local_ece(dialer, &(struct ibv_ece){.vendor_id = 0x15b3, .options = 0x1234}));
	OK(rdma_connect(dialer, &asked));
	struct rdma_cm_id *request = next_request();
	expect_data("hello", 56);
	EQUAL(event.param.conn.qp_num, asked.qp_num);
	EQUAL(event.param.conn.responder_resources, 3);
	EQUAL(event.param.conn.initiator_depth, 2);
	EQUAL(event.param.conn.retry_count, 7);
	EQUAL(rdma_get_dst_port(request), rdma_get_src_port(dialer));
	struct ibv_ece ece = {0};
	OK(rdma_get_remote_ece(request, &ece));
	EQUAL(ece.vendor_id, 0x15b3);
	EQUAL(ece.options, 0x1234);

	struct rdma_conn_param granted = saying("welcome");
	granted.responder_resources = 1;
	granted.rnr_retry_count = 5;
	OK(rdma_set_local_ece(request, &(struct ibv_ece){.vendor_id = 0x15b3, .options = 0x1200}));
	OK(rdma_accept(request, &granted));
	EXPECT(dialing, CONNECT_RESPONSE, 0);
	expect_data("welcome", 196);
	OK(rdma_get_remote_ece(dialer, &ece));
	EQUAL(ece.options, 0x1200);

	struct ibv_qp_attr dialer_rtr = attributes(dialer, IBV_QPS_RTR, RTR_MASK);
	struct ibv_qp_attr dialer_rts = attributes(dialer, IBV_QPS_RTS, RTS_MASK);
	struct ibv_qp_attr request_rtr = attributes(request, IBV_QPS_RTR, RTR_MASK);
	struct ibv_qp_attr request_rts = attributes(request, IBV_QPS_RTS, RTS_MASK);
	EQUAL(dialer_rtr.dest_qp_num, granted.qp_num);
	EQUAL(request_rtr.dest_qp_num, asked.qp_num);
	EQUAL(dialer_rts.sq_psn, request_rtr.rq_psn & 0xffffff);
	EQUAL(request_rts.sq_psn, dialer_rtr.rq_psn & 0xffffff);
	EQUAL(dialer_rtr.max_dest_rd_atomic, 0);
	EQUAL(dialer_rts.max_rd_atomic, 1);
	EQUAL(dialer_rts.rnr_retry, 5);
	EQUAL(request_rts.rnr_retry, 4);
	EQUAL(request_rts.retry_cnt, 7);
	EQUAL(dialer_rts.timeout, 11);
	EQUAL(dialer_rtr.min_rnr_timer, 0);
	EQUAL(attributes(dialer, IBV_QPS_INIT, INIT_MASK).qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
	EQUAL(attributes(request, IBV_QPS_INIT, INIT_MASK).qp_access_flags & 0xff,
	      IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
	bool is_roce = request_rtr.ah_attr.is_global;
	EQUAL(request_rtr.ah_attr.grh.traffic_class, is_roce ? 96 : 0);

	OK(rdma_notify(request, IBV_EVENT_COMM_EST));
	EXPECT(serving, ESTABLISHED, 0);
	FAILS(rdma_notify(request, IBV_EVENT_COMM_EST), EISCONN);
}

static void disconnect_waits_for_the_peer(void)
{
	struct rdma_cm_id *dialer = new_id(dialing, RDMA_PS_TCP);
	FAILS(rdma_disconnect(dialer), EINVAL);
	dial(route(dialer, new_listener(RDMA_PS_TCP, 0)));
	struct rdma_cm_id *request = next_request();
	complete(dialer, request);

	OK(rdma_disconnect(dialer));
	EXPECT(serving, DISCONNECTED, 0);
	EQUAL(is_readable(dialing, SILENCE_MS), false);
	OK(rdma_disconnect(request));
	EXPECT(dialing, DISCONNECTED, 0);
	FAILS(rdma_init_qp_attr(dialer, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, &(int){0}), EINVAL);
	EXPECT(dialing, TIMEWAIT_EXIT, 0);
}

static void rejections_have_reasons(void)
{
	static const char too_long[255];
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, 0);
	struct rdma_cm_id *dialer = new_dialer(listener);
	FAILS(rdma_connect(dialer, &(struct rdma_conn_param){.private_data = too_long, .private_data_len = 57}), EINVAL);
	dial(dialer);
	struct rdma_cm_id *request = next_request();
	FAILS(rdma_reject(request, too_long, 149), EINVAL);
	OK(rdma_reject(request, "no", 2));
	EXPECT(dialing, REJECTED, 28);
	expect_data("no", 148);

	dial(new_dialer(listener));
	OK(rdma_reject_ece(next_request(), NULL, 0));
	EXPECT(dialing, REJECTED, 35);

	dial(new_dialer(listener));
	FAILS(rdma_accept(next_request(), &(struct rdma_conn_param){.private_data = too_long, .private_data_len = 197}), EINVAL);
	EXPECT(dialing, REJECTED, 28);

	struct rdma_cm_id *late = new_dialer(listener);
	dial(new_dialer(listener));
	EQUAL(is_readable(serving, PATIENCE_MS), true);
	destroy(listener);
	EXPECT(dialing, REJECTED, 28);
	EQUAL(is_readable(serving, 0), false);
	dial(late);
	EXPECT(dialing, REJECTED, 8);
}

static void queue_pair_in_use_is_stale(void)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, 0);
	struct rdma_cm_id *first = new_dialer(listener);
	struct rdma_cm_id *second = new_dialer(listener);
	struct rdma_conn_param parameters = saying("");
	OK(rdma_connect(first, &parameters));
	complete(first, next_request());
	OK(rdma_connect(second, &parameters));
	EXPECT(dialing, REJECTED, 10);
	EXPECT(dialing, DISCONNECTED, 0);
}

static void full_backlog_drops_a_request(void)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, 1);
	dial(new_dialer(listener));
	EQUAL(is_readable(serving, PATIENCE_MS), true);
	dial(new_dialer(listener));
	EQUAL(is_readable(dialing, 5 * SILENCE_MS), false);
	next_request();
	EQUAL(is_readable(serving, 0), false);
	next_request(); /* resent after more than 4 s */
}

static void datagram_lookups(void)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_UDP, 0);
	struct rdma_cm_id *dialer = new_dialer(listener);
	FAILS(rdma_set_option(dialer, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){11}, 1), EINVAL);
	EQUAL(attributes(dialer, IBV_QPS_RTS, UD_INIT_MASK).qkey, RDMA_UDP_QKEY);
	dial(dialer);
	struct rdma_cm_id *request = next_request();
	expect_data("", 180);
	struct rdma_conn_param parameters = saying("here");
	OK(rdma_accept(request, &parameters));
	EXPECT(dialing, ESTABLISHED, 0);
	expect_data("here", 136);
	EQUAL(event.param.ud.qp_num, parameters.qp_num);
	EQUAL(event.param.ud.qkey, RDMA_UDP_QKEY);

	dial(new_dialer(listener));
	OK(rdma_reject(next_request(), "no", 2));
	EXPECT(dialing, UNREACHABLE, 2);
	expect_data("no", 136);

	dialer = new_dialer(listener);
	destroy(listener);
	dial(dialer);
	EXPECT(dialing, UNREACHABLE, 1);
}

static void port_spaces_are_apart(void)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_IB, 0);
	dial(route(new_id(dialing, RDMA_PS_TCP), listener));
	EXPECT(dialing, REJECTED, 8);
	struct rdma_cm_id *dialer = new_dialer(listener);
	dial(dialer);
	complete(dialer, next_request());
	OK(bind_to(new_id(serving, RDMA_PS_UDP), host.sin_addr, rdma_get_src_port(listener)));
}

static struct rdma_cm_id *new_sharer(void)
{
	struct rdma_cm_id *id = new_id(serving, RDMA_PS_TCP);
	OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){1}, sizeof(int)));
	return id;
}

static void ports_conflict(void)
{
	struct rdma_cm_id *first = new_sharer();
	struct rdma_cm_id *second = new_sharer();
	OK(bind_to(first, host.sin_addr, 0));
	in_port_t port = rdma_get_src_port(first);
	FAILS(bind_to(first, host.sin_addr, 0), EINVAL);
	FAILS(bind_to(new_id(serving, RDMA_PS_TCP), host.sin_addr, port), EADDRINUSE);
	FAILS(bind_to(new_id(serving, RDMA_PS_TCP), (struct in_addr){INADDR_ANY}, port), EADDRNOTAVAIL);
	OK(bind_to(second, host.sin_addr, port));
	FAILS(rdma_listen(first, 0), EADDRINUSE);
	destroy(second);
	OK(rdma_listen(first, 0));

	struct sockaddr_in6 any6 = {.sin6_family = AF_INET6, .sin6_port = port};
	struct rdma_cm_id *v6 = new_id(serving, RDMA_PS_TCP);
	FAILS(rdma_bind_addr(v6, (struct sockaddr *)&any6), EADDRNOTAVAIL);
	OK(rdma_set_option(v6, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){1}, sizeof(int)));
	OK(rdma_bind_addr(v6, (struct sockaddr *)&any6));
}

static void migration_takes_unread_events(void)
{
	struct rdma_cm_id *id = new_id(dialing, RDMA_PS_TCP);
	OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&host, PATIENCE_MS));
	EQUAL(is_readable(dialing, PATIENCE_MS), true);
	OK(rdma_migrate_id(id, spare));
	OK(fcntl(dialing->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(dialing, &(struct rdma_cm_event *){0}), EAGAIN);
	EXPECT(spare, ADDR_RESOLVED, 0);
}

static void path_can_be_given(void)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, 0);
	const struct ibv_sa_path_rec *found = new_dialer(listener)->route.path_rec;
	struct ibv_path_data given = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = {.dgid = found->dgid, .sgid = found->sgid, .pkey = found->pkey, .mtu = IBV_MTU_512},
	};
	struct rdma_cm_id *id = new_id(dialing, RDMA_PS_TCP);
	resolve_address(id, listener);
	OK(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &given, sizeof(given)));
	EXPECT(dialing, ROUTE_RESOLVED, 0);
	EQUAL(id->route.path_rec->mtu, IBV_MTU_512);
}

static const struct {
	const char *name;
	void (*run)(void);
} checks[] = {
	{"each side gets the other's terms", terms_cross_over},
	{"a disconnect waits for the peer", disconnect_waits_for_the_peer},
	{"rejections have reasons", rejections_have_reasons},
	{"a queue pair that is in use makes a connection stale", queue_pair_in_use_is_stale},
	{"a full backlog drops a request", full_backlog_drops_a_request},
	{"datagram lookups", datagram_lookups},
	{"port spaces are apart", port_spaces_are_apart},
	{"ports conflict", ports_conflict},
	{"a migration takes unread events", migration_takes_unread_events},
	{"a path can be given", path_can_be_given},
};

/* cmcheck_name returns NULL past the last check. */
const char *cmcheck_name(unsigned index)
{
	return index < sizeof(checks) / sizeof(*checks) ? checks[index].name : NULL;
}

/* cmcheck_run returns NULL, or what failed. */
const char *cmcheck_run(unsigned index, uint32_t address)
{
	host = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(address)};
	dialing = rdma_create_event_channel();
	serving = rdma_create_event_channel();
	spare = rdma_create_event_channel();
	if (!dialing || !serving || !spare)
		return "there is no connection manager";

	failure[0] = 0;
	if (!setjmp(failed))
		checks[index].run();

	for (; id_count > 0; id_count--) {
		if (ids[id_count - 1])
			rdma_destroy_id(ids[id_count - 1]);
	}
	rdma_destroy_event_channel(dialing);
	rdma_destroy_event_channel(serving);
	rdma_destroy_event_channel(spare);
	return failure[0] ? failure : NULL;
}
