SET LOCAL search_path = casecast_store;

-- Each prediction beside the first stored event that follows its request.
CREATE VIEW outcomes AS
SELECT
    p.*,
    p.end_probability > p.probability AS predicted_end,
    next.activity AS actual_activity,
    next.lifecycle AS actual_lifecycle,
    next.resource AS actual_resource,
    next.occurred_at AS actual_at,
    ending.ended AS actual_end,
    CASE
        WHEN next.activity IS NOT NULL THEN
            p.probability >= p.end_probability
            AND p.activity = next.activity
            AND (p.lifecycle IS NULL OR p.lifecycle = coalesce(lower(next.lifecycle), 'complete'))
        WHEN ending.ended THEN p.end_probability > p.probability
    END AS activity_correct,
    CASE
        WHEN next.activity IS NOT NULL THEN p.resource IS NOT DISTINCT FROM next.resource
    END AS resource_correct
FROM predictions p
LEFT JOIN LATERAL (
    SELECT *
    FROM (
        SELECT
            e.activity, e.lifecycle, e.resource, e.occurred_at,
            row_number() OVER (ORDER BY e.occurred_at, e.arrival) AS place
        FROM events e
        WHERE e.process_id = p.process_id AND e.case_id = p.case_id
            AND e.occurred_at >= p.last_event_at
    ) later
    WHERE occurred_at > p.last_event_at OR place > p.tied_events
    LIMIT 1
) next ON true
CROSS JOIN LATERAL (
    SELECT CASE
        WHEN next.activity IS NOT NULL THEN false
        WHEN (
            SELECT true FROM case_ends c WHERE c.process_id = p.process_id AND c.case_id = p.case_id
        ) THEN true
        WHEN (
            SELECT f.ended AND f.last_event_at = p.last_event_at
            FROM forecasts f WHERE f.process_id = p.process_id AND f.case_id = p.case_id
        ) THEN true
    END AS ended
    OFFSET 0  -- evaluate once per row, not once per use
) ending;

CREATE FUNCTION tally_case(process integer, of_case text) RETURNS SETOF case_tallies
LANGUAGE sql STABLE ROWS 2
SECURITY DEFINER  -- as in a view; whoever cannot use this schema cannot name the function
BEGIN ATOMIC
    SELECT
        process, model_version, (predicted_at AT TIME ZONE 'UTC')::date,
        count(*), count(activity_correct), count(*) FILTER (WHERE activity_correct),
        count(resource_correct), count(*) FILTER (WHERE resource_correct), of_case
    FROM outcomes
    WHERE process_id = process AND case_id = of_case
    GROUP BY 2, 3;
END;

CREATE SCHEMA casecast;

CREATE VIEW casecast.events AS
SELECT
    p.name AS process, e.case_id,
    row_number() OVER (PARTITION BY p.name, e.case_id ORDER BY e.occurred_at, e.arrival) AS position,
    e.activity, e.lifecycle, e.resource, e.occurred_at, e.attributes, e.event_id, e.load_id
FROM events e JOIN processes p ON p.id = e.process_id;

CREATE VIEW casecast.loads AS
SELECT
    p.name AS process, l.id AS load_id, l.origin, l.name, l.events, l.loaded_by, l.loaded_at,
    l.undone_by, l.undone_at
FROM loads l JOIN processes p ON p.id = l.process_id;

CREATE VIEW casecast.erasures AS
SELECT
    p.name AS process, e.case_id, e.erased_by, e.erased_at, e.reason, e.events, e.predictions,
    e.trained_versions
FROM erasures e JOIN processes p ON p.id = e.process_id;

CREATE VIEW casecast.setting_changes AS
SELECT p.name AS process, c.setting, c.old_value, c.new_value, c.changed_by, c.changed_at
FROM setting_changes c JOIN processes p ON p.id = c.process_id;

CREATE VIEW casecast.runs AS
SELECT p.name AS process, r.id AS run_id, r.started_at, r.finished_at, r.state, r.message
FROM runs r JOIN processes p ON p.id = r.process_id;

CREATE VIEW casecast.decisions AS
SELECT
    p.name AS process, d.version, d.decision, d.decided_by, d.decided_at, d.channel, d.comment,
    d.forced
FROM decisions d JOIN processes p ON p.id = d.process_id;

CREATE VIEW casecast.models AS
SELECT
    p.name AS process, m.version, m.status, m.verdict, m.created_at, d.decided_by, d.decided_at,
    (m.report #>> '{overall,activity_accuracy}')::float AS activity_accuracy,
    (m.report #>> '{overall,resource_accuracy}')::float AS resource_accuracy,
    m.device, m.watermark, m.checksum
FROM models m
JOIN processes p ON p.id = m.process_id
LEFT JOIN LATERAL (
    SELECT * FROM decisions d
    WHERE d.process_id = m.process_id AND d.version = m.version
    ORDER BY d.id DESC LIMIT 1
) d ON true;

CREATE VIEW casecast.validations AS
SELECT
    p.name AS process, m.version, m.verdict, m.report ->> 'summary' AS summary,
    (m.report #>> '{overall,examples}')::integer AS examples,
    (m.report #>> '{overall,activity_accuracy}')::float AS activity_accuracy,
    (m.report #>> '{overall,activity_log_loss}')::float AS activity_log_loss,
    (m.report #>> '{overall,resource_accuracy}')::float AS resource_accuracy,
    (m.report ->> 'live_version')::integer AS compared_with_version,
    m.created_at, m.report::jsonb
FROM models m JOIN processes p ON p.id = m.process_id;

CREATE VIEW casecast.predictions AS
SELECT
    n.name AS process, p.case_id, p.position, p.id AS prediction_id, p.predicted_at,
    p.model_version, p.caller, p.last_activity, p.last_event_at, p.activity, p.lifecycle,
    p.probability, p.end_probability, p.resource, p.resource_probability, p.next_seconds,
    p.remaining_seconds, p.request, p.response
FROM predictions p JOIN processes n ON n.id = p.process_id;

CREATE VIEW casecast.prediction_outcomes AS
SELECT
    n.name AS process, o.case_id, o.position, o.id AS prediction_id, o.predicted_at,
    o.model_version, o.last_activity, o.activity AS predicted_activity,
    o.lifecycle AS predicted_lifecycle, o.probability, o.predicted_end,
    o.resource AS predicted_resource, o.actual_activity, o.actual_lifecycle, o.actual_resource,
    o.actual_at, o.actual_end, o.activity_correct, o.resource_correct
FROM outcomes o JOIN processes n ON n.id = o.process_id;

CREATE VIEW casecast.daily_accuracy AS
WITH stale AS (SELECT DISTINCT process_id, case_id FROM stale_cases),
tallies AS (
    SELECT * FROM day_tallies
    UNION ALL
    SELECT
        t.process_id, t.model_version, t.day, -t.predictions, -t.outcomes, -t.activity_hits,
        -t.resource_outcomes, -t.resource_hits
    FROM stale s, LATERAL (
        SELECT * FROM case_tallies t
        WHERE t.process_id = s.process_id AND t.case_id = s.case_id OFFSET 0
    ) t
    UNION ALL
    SELECT
        t.process_id, t.model_version, t.day, t.predictions, t.outcomes, t.activity_hits,
        t.resource_outcomes, t.resource_hits
    FROM stale s, tally_case(s.process_id, s.case_id) t
)
SELECT
    n.name AS process, t.model_version, t.day,
    sum(t.predictions)::bigint AS predictions,
    sum(t.outcomes)::bigint AS outcomes,
    sum(t.activity_hits)::float / nullif(sum(t.outcomes), 0)::float AS activity_accuracy,
    sum(t.resource_hits)::float / nullif(sum(t.resource_outcomes), 0)::float AS resource_accuracy
FROM tallies t JOIN processes n ON n.id = t.process_id
GROUP BY 1, 2, 3
HAVING sum(t.predictions) > 0;

CREATE VIEW casecast.running_cases AS
SELECT
    n.name AS process, f.case_id, f.events, f.last_activity, f.last_event_at, f.model_version,
    f.activity, f.probability, f.resource, f.due_at, f.ends_at
FROM forecasts f JOIN processes n ON n.id = f.process_id
WHERE NOT f.ended AND f.activity IS NOT NULL;
