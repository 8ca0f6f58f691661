-- A store of format 1. Every later release must open it: never regenerate this file.
PRAGMA application_id = 1919706739;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE attempts (
    rollout_id TEXT NOT NULL, sequence_id INTEGER NOT NULL, attempt_id TEXT NOT NULL,
    status TEXT NOT NULL, error TEXT, start_time REAL NOT NULL, last_heartbeat_time REAL NOT NULL,
    end_time REAL, deadline REAL, PRIMARY KEY (rollout_id, sequence_id)) WITHOUT ROWID;
INSERT INTO "attempts" VALUES('ro-900dfe6b63bb4089b7bb9c07ad35beeb',1,'at-bf0d105ed6a144409e8a688616547a02','failed','boom',1.79819060906097698206e+09,1.79819060906097698206e+09,1.79819060906132507319e+09,NULL);
INSERT INTO "attempts" VALUES('ro-900dfe6b63bb4089b7bb9c07ad35beeb',2,'at-9354a9d155be455f91b2ef7762efa250','succeeded',NULL,1.79819060906161093706e+09,1.7981906090618460178e+09,1.79819060906230497359e+09,NULL);
CREATE TABLE resources (
    version INTEGER PRIMARY KEY, resources_id TEXT NOT NULL, body TEXT NOT NULL);
INSERT INTO "resources" VALUES(1,'v1','{"main_llm":{"llm":{"model":"m","endpoint":null,"sampling_parameters":{"temperature":0.5}}},"prompt":{"prompt":{"template":"{q}","engine":"f-string"}},"tries":{"value":3}}');
CREATE TABLE rollouts (
    position INTEGER PRIMARY KEY, rollout_id TEXT NOT NULL UNIQUE, input TEXT NOT NULL, mode TEXT,
    status TEXT NOT NULL, resources_version INTEGER, config TEXT NOT NULL, metadata TEXT NOT NULL,
    start_time REAL NOT NULL, end_time REAL, attempts INTEGER NOT NULL DEFAULT 0);
INSERT INTO "rollouts" VALUES(1,'ro-900dfe6b63bb4089b7bb9c07ad35beeb','{"q":"2 + 2?"}','train','succeeded',1,'{"timeout_seconds":600.0,"unresponsive_seconds":null,"max_attempts":2,"retry_condition":["failed","timeout","unresponsive"]}','{}',1.79819060905729436869e+09,1.79819060906230497359e+09,2);
INSERT INTO "rollouts" VALUES(2,'ro-c46c83a47815474081ddc830e0e60371','"waiting"',NULL,'queuing',1,'{"timeout_seconds":600.0,"unresponsive_seconds":null,"max_attempts":1,"retry_condition":["failed","timeout","unresponsive"]}','{}',1.79819060906251168251e+09,NULL,0);
CREATE TABLE spans (
    sequence_id INTEGER PRIMARY KEY, rollout_id TEXT NOT NULL, attempt_id TEXT NOT NULL,
    body TEXT NOT NULL);
INSERT INTO "spans" VALUES(1,'ro-900dfe6b63bb4089b7bb9c07ad35beeb','at-9354a9d155be455f91b2ef7762efa250','{"name":"rlfuse.chat","attributes":{"resource":"main_llm","main":true,"agent":null,"messages":[{"role":"user","content":"2 + 2?"}],"tools":null,"prompt_token_ids":[1,5],"choices":[{"message":{"role":"assistant","content":"4"},"finish_reason":"stop","token_ids":[9,2],"logprobs":[-0.5,-0.25]}]},"start_time":1798190609.0619078,"end_time":1798190609.0619078,"trace_id":null,"span_id":null,"parent_id":null,"error":null,"events":[]}');
INSERT INTO "spans" VALUES(2,'ro-900dfe6b63bb4089b7bb9c07ad35beeb','at-9354a9d155be455f91b2ef7762efa250','{"name":"rlfuse.reward","attributes":{"reward":1.0},"start_time":1798190609.0622342,"end_time":1798190609.0622342,"trace_id":null,"span_id":null,"parent_id":null,"error":null,"events":[]}');
CREATE INDEX resources_by_id ON resources (resources_id);
CREATE INDEX rollouts_by_status ON rollouts (status);
CREATE INDEX attempts_by_deadline ON attempts (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX spans_by_rollout ON spans (rollout_id);
COMMIT;
