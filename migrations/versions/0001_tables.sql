-- The large tables have no foreign keys: each would cost a look-up per imported row.
SET LOCAL search_path = casecast_store;

CREATE TABLE processes (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    settings jsonb NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE setting_changes (
    process_id integer NOT NULL REFERENCES processes,
    setting text NOT NULL,
    old_value jsonb,
    new_value jsonb,
    changed_by text NOT NULL,
    changed_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- One import, pull or RecordEvents call.
CREATE TABLE loads (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    process_id integer NOT NULL,
    origin text NOT NULL CHECK (origin IN ('file', 'table', 'engine', 'live')),
    name text NOT NULL,
    loaded_by text NOT NULL,
    loaded_at timestamptz NOT NULL DEFAULT now(),
    events integer NOT NULL,
    -- Arrival numbers of events that were stored already, so that undoing their load keeps them.
    repeats int8multirange,
    -- Stamped only once the load is visible, so a late commit gets a later watermark.
    watermark bigint,
    undone_by text,
    undone_at timestamptz
);
CREATE INDEX ON loads (process_id, watermark);
CREATE INDEX ON loads (process_id) WHERE repeats IS NOT NULL;
CREATE SEQUENCE watermarks;

CREATE TABLE events (
    arrival bigint NOT NULL,
    load_id bigint NOT NULL,
    occurred_at timestamptz NOT NULL,
    identity uuid NOT NULL,
    process_id integer NOT NULL,
    case_id text COLLATE "C" NOT NULL,
    activity text NOT NULL,
    lifecycle text,
    resource text,
    event_id text,
    attributes jsonb NOT NULL,
    PRIMARY KEY (process_id, case_id, identity)
);
CREATE INDEX ON events (load_id);

-- Cases that a source or a caller declared ended.
CREATE TABLE case_ends (
    process_id integer NOT NULL,
    case_id text COLLATE "C" NOT NULL,
    load_id bigint NOT NULL,
    PRIMARY KEY (process_id, case_id)
);
CREATE INDEX ON case_ends (load_id);

CREATE TABLE erasures (
    process_id integer NOT NULL REFERENCES processes,
    case_id text COLLATE "C" NOT NULL,
    erased_by text NOT NULL,
    erased_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    reason text NOT NULL,
    events integer NOT NULL,
    predictions integer NOT NULL,
    trained_versions integer[] NOT NULL,
    PRIMARY KEY (process_id, case_id)
);

CREATE TABLE pull_cursors (
    process_id integer NOT NULL REFERENCES processes,
    source text NOT NULL,
    definition text NOT NULL,
    highest text NOT NULL,
    PRIMARY KEY (process_id, source)
);

-- Events per resource and UTC day. Writers only append, so they never wait for each other.
CREATE TABLE resource_days (
    process_id integer NOT NULL,
    day integer NOT NULL,
    resource text NOT NULL,
    events integer NOT NULL,
    merged boolean NOT NULL DEFAULT false
);
CREATE INDEX ON resource_days (process_id, day);
CREATE INDEX ON resource_days (process_id) WHERE NOT merged;

CREATE TABLE runs (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    process_id integer NOT NULL REFERENCES processes,
    key text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    state text NOT NULL DEFAULT 'running' CHECK (state IN ('running', 'skipped', 'failed', 'done')),
    message text NOT NULL DEFAULT '',
    UNIQUE (process_id, key)
);

-- What the steps of a run hand to each other. Dropped when the run is done.
CREATE TABLE run_parts (
    run_id integer NOT NULL REFERENCES runs,
    name text NOT NULL,
    start bigint NOT NULL,
    content bytea NOT NULL,
    PRIMARY KEY (run_id, name, start)
);
ALTER TABLE run_parts ALTER content SET STORAGE EXTERNAL;  -- compressing scores gains little

CREATE TABLE models (
    process_id integer NOT NULL REFERENCES processes,
    version integer NOT NULL,
    run_id integer NOT NULL UNIQUE REFERENCES runs,
    status text NOT NULL CHECK (
        status IN ('candidate', 'live', 'retired', 'rejected', 'superseded', 'rolled_back', 'failed')
    ),
    verdict text NOT NULL,
    watermark bigint NOT NULL,
    device text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    report json NOT NULL,  -- not jsonb, which would reorder it
    report_html text NOT NULL,
    checksum text NOT NULL,
    bundle bytea NOT NULL,
    PRIMARY KEY (process_id, version)
);
CREATE UNIQUE INDEX one_live_model ON models (process_id) WHERE status = 'live';
CREATE UNIQUE INDEX one_candidate ON models (process_id) WHERE status = 'candidate';

CREATE TABLE decisions (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    process_id integer NOT NULL,
    version integer NOT NULL,
    decision text NOT NULL CHECK (decision IN ('approve', 'reject', 'rollback')),
    decided_by text NOT NULL,
    decided_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    channel text NOT NULL CHECK (channel IN ('command_line', 'airflow', 'policy')),
    comment text NOT NULL,
    forced boolean NOT NULL,
    FOREIGN KEY (process_id, version) REFERENCES models
);

CREATE TABLE predictions (
    id uuid NOT NULL,
    predicted_at timestamptz NOT NULL,
    last_event_at timestamptz NOT NULL,
    process_id integer NOT NULL,
    model_version integer NOT NULL,
    position integer NOT NULL,
    -- How many of the request's events share last_event_at; times alone cannot tell them apart.
    tied_events integer NOT NULL,
    probability real NOT NULL,
    end_probability real NOT NULL,
    resource_probability real NOT NULL,
    next_seconds real NOT NULL,
    remaining_seconds real NOT NULL,
    case_id text COLLATE "C",
    caller text NOT NULL,
    last_activity text NOT NULL,
    activity text NOT NULL,
    lifecycle text,
    resource text,
    request bytea NOT NULL,
    response bytea NOT NULL
) PARTITION BY RANGE (predicted_at);
CREATE INDEX ON predictions (case_id) WHERE case_id IS NOT NULL;
CREATE INDEX ON predictions USING brin (predicted_at) WITH (autosummarize = on);

-- Spool segments that have arrived, so that one sent twice is stored once.
CREATE TABLE history_segments (
    id uuid PRIMARY KEY,
    stored_at timestamptz NOT NULL DEFAULT now()
);

-- Accuracy is summed per case and per day. A case is stale from the moment it gets an event or a
-- prediction until it is tallied again; daily_accuracy computes stale cases on the fly.
CREATE TABLE stale_cases (
    process_id integer NOT NULL,
    case_id text COLLATE "C" NOT NULL
);

CREATE TABLE day_tallies (
    process_id integer NOT NULL,
    model_version integer NOT NULL,
    day date NOT NULL,
    predictions bigint NOT NULL,
    outcomes bigint NOT NULL,
    activity_hits bigint NOT NULL,
    resource_outcomes bigint NOT NULL,
    resource_hits bigint NOT NULL,
    PRIMARY KEY (process_id, day, model_version)
);

CREATE TABLE case_tallies (
    LIKE day_tallies,
    case_id text COLLATE "C" NOT NULL
);
CREATE INDEX ON case_tallies (process_id, case_id);

-- Where each case stands, and what the live model expects of it.
CREATE TABLE forecasts (
    process_id integer NOT NULL,
    case_id text COLLATE "C" NOT NULL,
    model_version integer NOT NULL,
    events integer NOT NULL,
    last_activity text NOT NULL,
    last_event_at timestamptz NOT NULL,
    -- The case counts as ended once the log's present has passed this.
    quiet_at timestamptz NOT NULL,
    ended boolean NOT NULL DEFAULT false,
    activity text,
    probability real,
    resource text,
    due_at timestamptz,
    ends_at timestamptz,
    PRIMARY KEY (process_id, case_id)
);
CREATE INDEX ON forecasts (process_id, due_at, case_id) WHERE NOT ended;

CREATE TABLE forecast_progress (
    process_id integer PRIMARY KEY REFERENCES processes,
    model_version integer NOT NULL,
    watermark bigint NOT NULL,
    present timestamptz,
    refreshed_at timestamptz NOT NULL DEFAULT now()
);
