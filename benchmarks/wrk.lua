-- Arguments: a content type, a file that lists paths, and then the files to send. Both go round in turn.
local requests, turn = {}, 0

function init(args)
  wrk.headers["Content-Type"] = args[1]
  for path in io.lines(args[2]) do
    for index = 3, #args do
      local file = assert(io.open(args[index], "rb"))
      requests[#requests + 1] = wrk.format("POST", path, nil, file:read("*a"))
      file:close()
    end
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format("%d %d %d %d %d %d", summary.requests, summary.duration, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout, latency:percentile(50), latency:percentile(99)))
end
