/*
 * What a test may ask of the model, through the functions that preload.c exports. Each concerns only
 * the process that calls it, and returns a negated errno if it fails.
 *
 * mlx5model_count(name)  How many commands of that name the process has made: a name from the table
 *                        in uverbs.c, "verbs" for all of those, or "rdma_cm".
 * mlx5model_pause()      The NIC stops looking at the process's doorbells, and leaves them as they are.
 *                        Commands still work, and requests from peers still arrive.
 * mlx5model_step()       It answers the doorbells that have been rung, and returns how many requests
 *                        it finished. It stays paused.
 * mlx5model_resume()     It goes on.
 * mlx5model_predict(qp, sends, receives)  See timing.c.
 */
#include "verbs.h"

static int64_t count(struct process *process, const struct request *request)
{
	const char *name = (const char *)request->data;

	if (!request->length || name[request->length - 1])
		return -EINVAL;
	return strcmp(name, "rdma_cm") == 0 ? (int64_t)process->cm_commands : uverbs_count(process, name);
}

static int64_t step(struct process *process)
{
	uint64_t before = requests_executed;

	uars_step(process);
	timing_check_fulfilled(process);
	return requests_executed - before;
}

static int predict(struct call *call)
{
	const uint64_t *arguments = call->request->arguments;

	for (struct device *device = devices; device < devices + device_count; device++) {
		struct qp *qp = qp_find(device, arguments[0]);

		if (qp && process_of(&qp->object) == call->process)
			return timing_predict(qp, arguments[1], arguments[2], call->reply->regions);
	}
	return -ENOENT;
}

int64_t control(struct call *call)
{
	struct process *process = call->process;

	switch (call->request->kind) {
	case REQUEST_COUNT:
		return count(process, call->request);
	case REQUEST_PAUSE:
	case REQUEST_RESUME:
		process->paused = call->request->kind == REQUEST_PAUSE;
		uars_wake(process);
		return 0;
	case REQUEST_STEP:
		return step(process);
	case REQUEST_PREDICT:
		return predict(call);
	default:
		return -ENOSYS;
	}
}
