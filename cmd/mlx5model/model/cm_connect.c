/*
 * The exchanges of InfiniBand's connection manager, which RoCE uses too.
 *
 *   Connect:     REQUEST ->   <- REPLY   READY ->     Either side may answer with REJECT.
 *   Disconnect:  DISCONNECT ->   <- DISCONNECT_REPLY   Both sides then pass through TIMEWAIT.
 *   Datagrams:   LOOKUP ->   <- LOOKUP_REPLY
 *
 * A message arrives in a later turn of the loop, so no handler runs inside another. A message
 * that needs an answer is resent at Linux's intervals. That is how a request gets past a full
 * backlog, where it is dropped. The answer to a repeated request that the program has yet to
 * accept is WAIT, which lengthens the interval.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cm.h"

enum message_type { REQUEST, REPLY, READY, REJECT, WAIT, DISCONNECT, DISCONNECT_REPLY, LOOKUP, LOOKUP_REPLY };

/* How much private data a message takes. It always arrives padded with zeros to that length. */
static const uint8_t data_size[] = {[REQUEST] = 56, [REPLY] = 196, [REJECT] = 148, [LOOKUP] = 180, [LOOKUP_REPLY] = 136};

enum reason {
	LOOKUP_NO_LISTENER = 1,
	LOOKUP_REJECTED = 2,
	REJECT_TIMEOUT = 4,
	REJECT_NO_LISTENER = 8,
	REJECT_STALE_CONNECTION = 10,
	REJECT_BY_PROGRAM = 28,
	REJECT_VENDOR_OPTION = 35,
};

enum { RESENDS = 15, ANSWER_TIMEOUT = 20, PROGRAM_TIMEOUT = 24, MAX_RETRY_COUNT = 7, PEER_BUCKETS = 4096 };

struct cm_message {
	struct timer arrival;
	enum message_type type;
	struct device *from_device;
	struct device *to_device;
	struct cm_name from;
	struct cm_name to; /* unknown until the other side has answered */
	enum reason reason;
	uint32_t psn;
	struct rdma_ucm_conn_param parameters;
	struct rdma_ucm_ece ece;

	/* Only a REQUEST or LOOKUP has these. */
	uint16_t port_space;
	enum cm_transport transport;
	union cm_address source;
	union cm_address destination;
	struct cm_path path;
};

/* The ids with a peer, by the peer's queue pair. This finds repeated requests and stale connections. */
static LIST_HEAD(, cm_id) peers[PEER_BUCKETS];

static void receive(struct timer *);

/* duration converts one of InfiniBand's exponents, rounding as Linux does. */
static uint64_t duration(int exponent)
{
	return MILLISECOND << MAX(MIN(exponent, 31) - 8, 0);
}

/* Sending */

static void transmit(const struct cm_message *message)
{
	if (!cable_carries(message->from_device, message->to_device, 1))
		return;
	struct cm_message *copy = allocate(sizeof(*copy));
	*copy = *message;
	timer_start(&copy->arrival, 0, receive);
}

static struct cm_message message_from(const struct cm_id *id, enum message_type type)
{
	return (struct cm_message){
		.type = type,
		.from_device = id->device,
		.to_device = id->remote_device,
		.from = id->name,
		.to = id->peer,
		.psn = id->terms.receive_psn,
		.parameters.qp_num = id->terms.local_qp,
	};
}

static void send_plain(const struct cm_id *id, enum message_type type)
{
	struct cm_message message = message_from(id, type);
	transmit(&message);
}

/* answer replies on behalf of an id that does not exist. */
static void answer(const struct cm_message *to, enum message_type type, enum reason reason)
{
	transmit(&(struct cm_message){
		.type = type,
		.from_device = to->to_device,
		.to_device = to->from_device,
		.from = to->to,
		.to = to->from,
		.reason = reason,
	});
}

static int set_data(struct cm_message *message, const uint8_t *data, size_t length)
{
	if (length > data_size[message->type])
		return -EINVAL;
	memset(message->parameters.private_data, 0, sizeof(message->parameters.private_data));
	memcpy(message->parameters.private_data, data, length);
	message->parameters.private_data_len = data_size[message->type];
	return 0;
}

static int set_parameters(struct cm_message *message, const struct rdma_ucm_conn_param *given, struct rdma_ucm_ece ece)
{
	message->parameters = *given;
	message->parameters.qp_num &= 0xffffff;
	message->parameters.retry_count = MIN(given->retry_count, MAX_RETRY_COUNT);
	message->parameters.rnr_retry_count = MIN(given->rnr_retry_count, MAX_RETRY_COUNT);
	message->ece = (struct rdma_ucm_ece){ece.vendor_id & 0xffffff, ece.attr_mod};
	return set_data(message, given->private_data, given->private_data_len);
}

/* States */

static void list_peer(struct cm_id *id, const struct cm_message *message)
{
	id->peer = message->from;
	id->terms.remote_qp = message->parameters.qp_num;
	LIST_INSERT_HEAD(&peers[id->terms.remote_qp % PEER_BUCKETS], id, among_peers);
	id->peer_is_listed = true;
}

static void leave_timewait(struct timer *timer)
{
	struct cm_id *id = CONTAINER(timer, struct cm_id, timer);
	id->exchange = EXCHANGE_OVER;
	if (id->state == ID_DISCONNECTED)
		cm_notify(id, CM_TIMEWAIT_EXIT, 0);
}

/* enter also gives up on any message that awaited an answer in the old state. */
static void enter(struct cm_id *id, enum exchange_state state)
{
	timer_stop(&id->timer);
	free(id->unanswered);
	id->unanswered = NULL;
	id->exchange = state;
	if (id->peer_is_listed && (state == EXCHANGE_OVER || state == TIMEWAIT)) {
		LIST_REMOVE(id, among_peers);
		id->peer_is_listed = false;
	}
	if (state == TIMEWAIT)
		timer_start(&id->timer, duration(cm_path_timeout(id)), leave_timewait);
}

static void report_disconnected(struct cm_id *id, int status)
{
	if (id->state != ID_CONNECTING)
		return;
	id->state = ID_DISCONNECTED;
	cm_notify(id, CM_DISCONNECTED, status);
}

static void no_answer(struct timer *);

static void await_answer(struct cm_id *id, int timeout)
{
	timer_stop(&id->timer);
	timer_start(&id->timer, duration(timeout) + 2 * duration(id->path.lifetime & PATH_VALUE), no_answer);
}

static void no_answer(struct timer *timer)
{
	struct cm_id *id = CONTAINER(timer, struct cm_id, timer);
	if (id->resends_left > 0) {
		id->resends_left--;
		transmit(id->unanswered);
		await_answer(id, ANSWER_TIMEOUT);
	} else if (id->exchange == DISCONNECT_SENT) {
		enter(id, TIMEWAIT);
		report_disconnected(id, -ETIMEDOUT);
	} else {
		enter(id, EXCHANGE_OVER);
		cm_notify(id, CM_UNREACHABLE, -ETIMEDOUT);
	}
}

static void send_until_answered(struct cm_id *id, const struct cm_message *message, enum exchange_state state)
{
	enter(id, state);
	id->unanswered = allocate(sizeof(*message));
	*id->unanswered = *message;
	id->resends_left = RESENDS;
	transmit(message);
	await_answer(id, ANSWER_TIMEOUT);
}

/* What the program does */

int cm_connect(struct cm_id *id, const struct rdma_ucm_conn_param *parameters, struct rdma_ucm_ece ece)
{
	if (id->state != ID_ROUTE_RESOLVED)
		return -EINVAL;
	struct cm_message request = message_from(id, id->transport == CM_UD ? LOOKUP : REQUEST);
	int err = set_parameters(&request, parameters, ece);
	if (err)
		return err;
	request.port_space = id->port_space;
	request.transport = id->transport;
	request.source = id->source;
	request.destination = id->destination;
	request.path = id->path;

	id->terms.local_qp = request.parameters.qp_num;
	id->terms.responder_resources = parameters->responder_resources;
	id->terms.initiator_depth = parameters->initiator_depth;
	id->terms.retry_count = request.parameters.retry_count;
	id->state = ID_CONNECTING;
	send_until_answered(id, &request, REQUEST_SENT);
	return 0;
}

static int send_reject(struct cm_id *id, enum reason reason, const uint8_t *data, size_t length)
{
	bool lookup = id->transport == CM_UD;
	struct cm_message reject = message_from(id, lookup ? LOOKUP_REPLY : REJECT);
	reject.reason = lookup ? LOOKUP_REJECTED : reason;
	int err = set_data(&reject, data, length);
	if (err)
		return err;
	if (id->exchange < REQUEST_SENT || id->exchange > REPLY_RECEIVED || (lookup && id->exchange != REQUEST_RECEIVED))
		return -EINVAL;
	transmit(&reject);
	enter(id, id->exchange == REPLY_SENT ? TIMEWAIT : EXCHANGE_OVER);
	return 0;
}

/* reject_if_possible does nothing once the connection is made or over. */
static void reject_if_possible(struct cm_id *id, enum reason reason)
{
	send_reject(id, reason, (const uint8_t *)"", 0);
}

int cm_reject(struct cm_id *id, uint8_t reason, const uint8_t *data, size_t length)
{
	if (reason && reason != REJECT_BY_PROGRAM && reason != REJECT_VENDOR_OPTION)
		return -EINVAL;
	return send_reject(id, reason ? reason : REJECT_BY_PROGRAM, data, length);
}

static int send_reply(struct cm_id *id, const struct rdma_ucm_conn_param *parameters, struct rdma_ucm_ece ece)
{
	struct cm_message reply = message_from(id, id->transport == CM_UD ? LOOKUP_REPLY : REPLY);
	int err = set_parameters(&reply, parameters, ece);
	if (err)
		return err;
	if (id->exchange != REQUEST_RECEIVED)
		return -EINVAL;
	if (id->transport == CM_UD) {
		transmit(&reply);
		enter(id, EXCHANGE_OVER);
		return 0;
	}
	id->terms.responder_resources = parameters->responder_resources;
	id->terms.initiator_depth = parameters->initiator_depth;
	send_until_answered(id, &reply, REPLY_SENT);
	return 0;
}

static int send_ready(struct cm_id *id)
{
	if (id->exchange != REPLY_RECEIVED)
		return -EINVAL;
	send_plain(id, READY);
	enter(id, CONNECTED);
	return 0;
}

/* With parameters cm_accept answers a request, and without them a reply. If it fails, it rejects. */
int cm_accept(struct cm_id *id, const struct rdma_ucm_conn_param *parameters, struct rdma_ucm_ece ece)
{
	if (id->state != ID_CONNECTING)
		return -EINVAL;
	int err = parameters ? send_reply(id, parameters, ece) : send_ready(id);
	if (err)
		reject_if_possible(id, REJECT_BY_PROGRAM);
	return err;
}

/* Data from the dialer proves that it is ready, even if its READY was lost. */
int cm_data_arrived(struct cm_id *id)
{
	if (id->exchange == CONNECTED)
		return -EISCONN;
	if (id->exchange != REPLY_SENT)
		return -EINVAL;
	enter(id, CONNECTED);
	cm_notify(id, CM_ESTABLISHED, 0);
	return 0;
}

/* The side that disconnects first gets its event only when the other has disconnected too. */
int cm_disconnect(struct cm_id *id)
{
	if (id->exchange == EXCHANGE_UNUSED)
		return -EINVAL;
	if (id->exchange == CONNECTED) {
		struct cm_message disconnect = message_from(id, DISCONNECT);
		send_until_answered(id, &disconnect, DISCONNECT_SENT);
	} else if (id->exchange == DISCONNECT_RECEIVED) {
		send_plain(id, DISCONNECT_REPLY);
		enter(id, TIMEWAIT);
	}
	return 0;
}

/* cm_hang_up tells the peer, once, that an id is being destroyed. */
void cm_hang_up(struct cm_id *id)
{
	reject_if_possible(id, id->exchange == REQUEST_SENT ? REJECT_TIMEOUT : REJECT_BY_PROGRAM);
	cm_disconnect(id);
	enter(id, EXCHANGE_OVER);
}

/* Receiving */

/* id_facing returns the id whose peer sent a message, even if the sender does not know its name yet. */
static struct cm_id *id_facing(const struct cm_message *message)
{
	struct cm_id *id;
	LIST_FOREACH(id, &peers[message->parameters.qp_num % PEER_BUCKETS], among_peers) {
		if (id->peer.serial == message->from.serial)
			break;
	}
	return id;
}

/* A queue pair that connects while we hold a connection to it has lost the old one. Both end. */
static bool ends_stale_connection(const struct cm_message *message)
{
	uint32_t qp = message->parameters.qp_num;
	struct cm_id *id;
	LIST_FOREACH(id, &peers[qp % PEER_BUCKETS], among_peers) {
		if (id->transport == CM_UD || id->terms.remote_qp != qp || id->remote_device != message->from_device)
			continue;
		answer(message, REJECT, REJECT_STALE_CONNECTION);
		if (id->exchange == CONNECTED)
			cm_disconnect(id);
		return true;
	}
	return false;
}

/* event_for shows a message from the receiver's side: the reads that one side starts, the other serves. */
static struct rdma_ucm_event_resp event_for(const struct cm_message *message, enum cm_event_type type)
{
	const struct rdma_ucm_conn_param *sent = &message->parameters;
	struct rdma_ucm_event_resp event = {.event = type, .status = message->reason};
	if (message->type == LOOKUP || message->type == LOOKUP_REPLY) {
		memcpy(event.param.ud.private_data, sent->private_data, sizeof(sent->private_data));
		event.param.ud.private_data_len = data_size[message->type];
		return event;
	}
	memcpy(event.param.conn.private_data, sent->private_data, sizeof(sent->private_data));
	event.param.conn.private_data_len = data_size[message->type];
	if (message->type == REJECT)
		return event;
	event.param.conn.qp_num = sent->qp_num;
	event.param.conn.srq = sent->srq != 0;
	event.param.conn.flow_control = sent->flow_control & 1;
	event.param.conn.responder_resources = sent->initiator_depth;
	event.param.conn.initiator_depth = sent->responder_resources;
	event.param.conn.retry_count = message->type == REQUEST ? sent->retry_count : 0;
	event.param.conn.rnr_retry_count = sent->rnr_retry_count;
	event.ece = message->ece;
	return event;
}

static void take_terms(struct cm_id *id, const struct cm_message *message)
{
	list_peer(id, message);
	id->terms.send_psn = message->psn;
	id->terms.responder_resources = message->parameters.initiator_depth;
	id->terms.initiator_depth = message->parameters.responder_resources;
	id->terms.rnr_retry_count = message->parameters.rnr_retry_count;
}

static struct cm_path reversed(const struct cm_path *path)
{
	struct cm_path back = *path;
	memcpy(back.source_gid, path->destination_gid, sizeof(back.source_gid));
	memcpy(back.destination_gid, path->source_gid, sizeof(back.destination_gid));
	back.source_lid = path->destination_lid;
	back.destination_lid = path->source_lid;
	return back;
}

static void refuse_request(const struct cm_message *request, bool port_is_served)
{
	if (request->type == LOOKUP)
		answer(request, LOOKUP_REPLY, port_is_served ? LOOKUP_REJECTED : LOOKUP_NO_LISTENER);
	else
		answer(request, REJECT, port_is_served ? REJECT_BY_PROGRAM : REJECT_NO_LISTENER);
}

static void receive_request(const struct cm_message *request)
{
	struct cm_id *id = id_facing(request);
	if (id) {
		if (request->type == REQUEST && id->exchange == REQUEST_RECEIVED)
			send_plain(id, WAIT);
		return;
	}
	if (request->type == REQUEST && ends_stale_connection(request))
		return;

	bool port_is_served;
	struct cm_id *listener = cm_listener(request->port_space, request->to_device, &request->destination, &port_is_served);
	if (!listener || (listener->transport && listener->transport != request->transport)) {
		refuse_request(request, port_is_served);
		return;
	}
	if (listener->backlog > 0)
		id = cm_create(listener->channel, request->port_space, request->transport);
	if (!id) {
		if (request->type == LOOKUP)
			refuse_request(request, true);
		return;
	}
	id->state = ID_CONNECTING;
	id->source = request->destination;
	id->destination = request->source;
	id->device = request->to_device;
	id->remote_device = request->from_device;
	id->path = reversed(&request->path);
	id->has_path = request->type == REQUEST;
	id->terms.retry_count = request->parameters.retry_count;
	take_terms(id, request);
	enter(id, REQUEST_RECEIVED);
	cm_report_request(listener, id, event_for(request, CM_CONNECT_REQUEST));
}

static void receive_reply(struct cm_id *id, const struct cm_message *reply)
{
	if (id->exchange == REPLY_RECEIVED)
		send_plain(id, WAIT);
	if (id->exchange == CONNECTED)
		send_plain(id, READY);
	if (id->exchange != REQUEST_SENT || ends_stale_connection(reply))
		return;
	take_terms(id, reply);
	enter(id, REPLY_RECEIVED);
	cm_report(id, event_for(reply, CM_CONNECT_RESPONSE));
}

static void receive_lookup_reply(struct cm_id *id, const struct cm_message *reply)
{
	if (id->exchange != REQUEST_SENT)
		return;
	enter(id, EXCHANGE_OVER);
	struct rdma_ucm_event_resp event = event_for(reply, reply->reason ? CM_UNREACHABLE : CM_ESTABLISHED);
	if (!reply->reason) {
		event.param.ud.qp_num = reply->parameters.qp_num;
		event.param.ud.qkey = cm_qkey(id);
		event.param.ud.ah_attr = cm_address_vector(id);
	}
	cm_report(id, event);
}

static void receive_reject(struct cm_id *id, const struct cm_message *reject)
{
	if (id->exchange < REQUEST_SENT || id->exchange > DISCONNECT_SENT)
		return;
	bool may_have_sent_data = id->exchange >= REPLY_RECEIVED || reject->reason == REJECT_STALE_CONNECTION;
	enter(id, may_have_sent_data ? TIMEWAIT : EXCHANGE_OVER);
	cm_report(id, event_for(reject, CM_REJECTED));
}

static void receive_disconnect(struct cm_id *id, const struct cm_message *disconnect)
{
	if (!id || id->exchange == TIMEWAIT) {
		answer(disconnect, DISCONNECT_REPLY, 0);
	} else if (id->exchange == REPLY_SENT || id->exchange == CONNECTED || id->exchange == DISCONNECT_SENT) {
		enter(id, DISCONNECT_RECEIVED);
		report_disconnected(id, 0);
	}
}

static void receive_disconnect_reply(struct cm_id *id)
{
	if (id->exchange != DISCONNECT_SENT && id->exchange != DISCONNECT_RECEIVED)
		return;
	enter(id, TIMEWAIT);
	report_disconnected(id, 0);
}

static void dispatch(const struct cm_message *message)
{
	if (message->type == REQUEST || message->type == LOOKUP) {
		receive_request(message);
		return;
	}
	struct cm_id *id = message->to.serial ? cm_find(message->to) : id_facing(message);
	if (message->type == DISCONNECT)
		receive_disconnect(id, message);
	if (!id)
		return;
	switch (message->type) {
	case REPLY:
		receive_reply(id, message);
		break;
	case LOOKUP_REPLY:
		receive_lookup_reply(id, message);
		break;
	case READY:
		cm_data_arrived(id);
		break;
	case REJECT:
		receive_reject(id, message);
		break;
	case WAIT:
		if (id->exchange == REQUEST_SENT || id->exchange == REPLY_SENT)
			await_answer(id, PROGRAM_TIMEOUT);
		break;
	case DISCONNECT_REPLY:
		receive_disconnect_reply(id);
		break;
	default:
		break;
	}
}

static void receive(struct timer *arrival)
{
	struct cm_message *message = CONTAINER(arrival, struct cm_message, arrival);
	dispatch(message);
	free(message);
}
