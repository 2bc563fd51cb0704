PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE devices (
	"key" TEXT NOT NULL, 
	record TEXT NOT NULL, 
	ever_attached BOOLEAN NOT NULL, 
	workers INTEGER NOT NULL, 
	busy INTEGER NOT NULL, 
	CONSTRAINT devices_pk PRIMARY KEY ("key"), 
	CONSTRAINT devices_busy CHECK (0 <= busy AND busy <= workers)
);
INSERT INTO "devices" VALUES('cpu-interpreter','{"name":"cpu-interpreter","target":"cpu","sm_count":3,"memory_bytes":null,"shared_bytes":null,"pci_id":null}',1,0,0);
CREATE TABLE figures (
	id INTEGER NOT NULL, 
	problem_id INTEGER NOT NULL, 
	kernel TEXT NOT NULL, 
	device TEXT NOT NULL, 
	triton TEXT NOT NULL, 
	fingerprint TEXT NOT NULL, 
	source TEXT NOT NULL, 
	measured_at DATETIME NOT NULL, 
	served BOOLEAN NOT NULL, 
	latest BOOLEAN NOT NULL, 
	time_us DOUBLE NOT NULL, 
	spread DOUBLE NOT NULL, 
	rivals BIGINT NOT NULL, 
	ratio DOUBLE, 
	log_ratio DOUBLE, 
	gain DOUBLE, 
	tflops DOUBLE, 
	gigabytes_per_s DOUBLE, 
	best_tflops DOUBLE, 
	best_gigabytes_per_s DOUBLE, 
	CONSTRAINT figures_pk PRIMARY KEY (id), 
	CONSTRAINT figures_id_fk FOREIGN KEY(id) REFERENCES results (id) ON DELETE CASCADE
);
INSERT INTO "figures" VALUES(1,2,'matmul','cpu-interpreter','3.6.0','c8a815fbf865c1bb','tuned','2026-12-29 15:43:14.035651',1,1,6.0699671499605756253e+04,7.3232776884705891307e-02,223132457,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "figures" VALUES(2,1,'matmul','cpu-interpreter','3.6.0','c8a815fbf865c1bb','tuned','2026-12-29 15:43:16.860022',1,1,6.24209435004559054505e+04,1.17192036679576186419e-01,223132457,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE jobs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	kernel TEXT NOT NULL, 
	device TEXT NOT NULL, 
	options TEXT NOT NULL, 
	state TEXT NOT NULL, 
	error TEXT, 
	turn BIGINT NOT NULL, 
	idempotency_key TEXT, 
	request_digest TEXT, 
	created_at DATETIME NOT NULL, 
	started_at DATETIME, 
	finished_at DATETIME, 
	CONSTRAINT jobs_finished CHECK ((state IN ('queued', 'running')) = (finished_at IS NULL)), 
	CONSTRAINT jobs_reason CHECK (state <> 'failed' OR error IS NOT NULL), 
	CONSTRAINT jobs_state CHECK (state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')), 
	CONSTRAINT jobs_device_fk FOREIGN KEY(device) REFERENCES devices ("key"), 
	CONSTRAINT jobs_once UNIQUE (idempotency_key)
);
INSERT INTO "jobs" VALUES(1,'matmul','cpu-interpreter','{"mode":"tune","trials":2,"seconds":null,"trial_timeout_s":null,"seed":0,"sampler":"auto","only":{},"configs":[],"code":{"the kernel matmul":"5b3e2296e859668e"}}','succeeded',NULL,2,NULL,NULL,'2026-12-29 15:43:11.354514','2026-12-29 15:43:11.425505','2026-12-29 15:43:16.874658');
CREATE TABLE problem_fields (
	problem_id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	CONSTRAINT problem_fields_pk PRIMARY KEY (problem_id, name), 
	CONSTRAINT problem_fields_problem_id_fk FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "problem_fields" VALUES(1,'d305a4c9c120341b93a2ad1776c20fc3','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(1,'922457c36d1094e4a267693f609f086d','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(1,'ea59b98b27342f53c6851069f5881d12','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(1,'9cf186fad1c4a845e0851e8859a13b42','86cffcf1f62e4299ff4a82b8288997a1');
INSERT INTO "problem_fields" VALUES(1,'fe2ffc7f081445d07e87ab0cfed10139','18a343d377152b55d4f0d2e86a2879dc');
INSERT INTO "problem_fields" VALUES(1,'86f6e9790f3cf26caa1eec4ed97db54a','2d3df0f3b417135bfed46930fdd5a063');
INSERT INTO "problem_fields" VALUES(1,'f713c559b90810679a6d88e3237947cc','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(1,'a10b807dae7c028a997b567f2860ca9c','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(1,'95f064c2ce32f94f3128ab60197f4231','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(1,'df2b2351b6a08b9c1ea8f68af3fa6224','776cef04829d5d743f6a1bad2a143069');
INSERT INTO "problem_fields" VALUES(1,'299c3f60caade09b551f4c463a933e4f','f9f50f45c4db162e56226fb7eac4c100');
INSERT INTO "problem_fields" VALUES(2,'d305a4c9c120341b93a2ad1776c20fc3','715ce9eb173b4300b515e34bfd074ef8');
INSERT INTO "problem_fields" VALUES(2,'922457c36d1094e4a267693f609f086d','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(2,'ea59b98b27342f53c6851069f5881d12','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(2,'9cf186fad1c4a845e0851e8859a13b42','86cffcf1f62e4299ff4a82b8288997a1');
INSERT INTO "problem_fields" VALUES(2,'fe2ffc7f081445d07e87ab0cfed10139','18a343d377152b55d4f0d2e86a2879dc');
INSERT INTO "problem_fields" VALUES(2,'86f6e9790f3cf26caa1eec4ed97db54a','2d3df0f3b417135bfed46930fdd5a063');
INSERT INTO "problem_fields" VALUES(2,'f713c559b90810679a6d88e3237947cc','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(2,'a10b807dae7c028a997b567f2860ca9c','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(2,'95f064c2ce32f94f3128ab60197f4231','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(2,'df2b2351b6a08b9c1ea8f68af3fa6224','776cef04829d5d743f6a1bad2a143069');
INSERT INTO "problem_fields" VALUES(2,'299c3f60caade09b551f4c463a933e4f','f9f50f45c4db162e56226fb7eac4c100');
INSERT INTO "problem_fields" VALUES(3,'d305a4c9c120341b93a2ad1776c20fc3','c55425f4a5a3138a22097ac24b9fb98b');
INSERT INTO "problem_fields" VALUES(3,'922457c36d1094e4a267693f609f086d','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(3,'ea59b98b27342f53c6851069f5881d12','d2b58ac5824d63491d856009a560d9f7');
INSERT INTO "problem_fields" VALUES(3,'9cf186fad1c4a845e0851e8859a13b42','86cffcf1f62e4299ff4a82b8288997a1');
INSERT INTO "problem_fields" VALUES(3,'fe2ffc7f081445d07e87ab0cfed10139','18a343d377152b55d4f0d2e86a2879dc');
INSERT INTO "problem_fields" VALUES(3,'86f6e9790f3cf26caa1eec4ed97db54a','2d3df0f3b417135bfed46930fdd5a063');
INSERT INTO "problem_fields" VALUES(3,'f713c559b90810679a6d88e3237947cc','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(3,'a10b807dae7c028a997b567f2860ca9c','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(3,'95f064c2ce32f94f3128ab60197f4231','31e688077b3f7e17eecd95b37fe2eae8');
INSERT INTO "problem_fields" VALUES(3,'df2b2351b6a08b9c1ea8f68af3fa6224','776cef04829d5d743f6a1bad2a143069');
INSERT INTO "problem_fields" VALUES(3,'299c3f60caade09b551f4c463a933e4f','f9f50f45c4db162e56226fb7eac4c100');
CREATE TABLE problems (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	kernel TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	family TEXT NOT NULL, 
	fields TEXT NOT NULL, 
	sizes TEXT NOT NULL, 
	CONSTRAINT problems_once UNIQUE (digest)
);
INSERT INTO "problems" VALUES(1,'matmul','{"dtype":"float16","k":32,"m":32,"n":32}','053b39dfc4d46e6cf359d1f541500927','ab5d3b110573a97de13dad133f9904ab','{"m":32,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true}','{"m":32,"n":32,"k":32}');
INSERT INTO "problems" VALUES(2,'matmul','{"dtype":"float16","k":32,"m":16,"n":32}','3617c61fac3187c4aa133464431c9c27','ab5d3b110573a97de13dad133f9904ab','{"m":16,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true}','{"m":16,"n":32,"k":32}');
INSERT INTO "problems" VALUES(3,'matmul','{"dtype":"float16","k":32,"m":17,"n":32}','a87b7a0fea656660174f572f8f3e1f3e','ab5d3b110573a97de13dad133f9904ab','{"m":17,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true}','{"m":17,"n":32,"k":32}');
CREATE TABLE results (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	task_id INTEGER, 
	problem_id INTEGER NOT NULL, 
	kernel TEXT NOT NULL, 
	family TEXT NOT NULL, 
	device TEXT NOT NULL, 
	source TEXT NOT NULL, 
	eligible BOOLEAN NOT NULL, 
	time_us DOUBLE NOT NULL, 
	measured_at DATETIME NOT NULL, 
	digest TEXT NOT NULL, 
	record TEXT NOT NULL, 
	CONSTRAINT results_bench CHECK (source <> 'bench' OR NOT eligible), 
	CONSTRAINT results_time CHECK (time_us > 0 AND time_us < 1e300), 
	CONSTRAINT results_device_fk FOREIGN KEY(device) REFERENCES devices ("key"), 
	CONSTRAINT results_problem_id_fk FOREIGN KEY(problem_id) REFERENCES problems (id), 
	CONSTRAINT results_task_id_fk FOREIGN KEY(task_id) REFERENCES tasks (id), 
	CONSTRAINT results_eligible UNIQUE (id, eligible), 
	CONSTRAINT results_one_for_a_task UNIQUE (task_id)
);
INSERT INTO "results" VALUES(1,1,2,'matmul','ab5d3b110573a97de13dad133f9904ab','cpu-interpreter','tuned',1,6.0699671499605756253e+04,'2026-12-29 15:43:14.035651','bba849bdbe793bd4e1ddc2f5bcc4ec3a','{"kernel":"matmul","problem":{"m":16,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"device":"cpu-interpreter","config":{"implementation":"portable","block_m":16,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"time_us":60699.671499605756,"baselines":{},"failed_baselines":[],"provenance":{"device":{"name":"cpu-interpreter","target":"cpu","sm_count":3,"memory_bytes":null,"shared_bytes":null,"pci_id":null},"triton":"3.6.0","fingerprint":"c8a815fbf865c1bb","measured_at":"2026-12-29T15:43:14.035651Z","torch":"2.11.0+cu130","driver":null,"warptune":"0.1.0","node":null,"timing":"wall clock of Triton''s interpreter; it proves correctness only","verified":"reference","disturbances":[],"ceilings":null},"spread":0.07323277688470589,"source":"tuned","eligible":true,"superseded":false,"match":null,"default_time_us":60699.671499605756,"runners_up":[],"resources":null,"flops":32768.0,"bytes_moved":4096.0,"calibration":null,"notes":[]}');
INSERT INTO "results" VALUES(2,2,1,'matmul','ab5d3b110573a97de13dad133f9904ab','cpu-interpreter','tuned',1,6.24209435004559054505e+04,'2026-12-29 15:43:16.860022','20326950b53350dfb90334fb8f374bad','{"kernel":"matmul","problem":{"m":32,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"device":"cpu-interpreter","config":{"implementation":"portable","block_m":32,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"time_us":62420.943500455905,"baselines":{},"failed_baselines":[],"provenance":{"device":{"name":"cpu-interpreter","target":"cpu","sm_count":3,"memory_bytes":null,"shared_bytes":null,"pci_id":null},"triton":"3.6.0","fingerprint":"c8a815fbf865c1bb","measured_at":"2026-12-29T15:43:16.860022Z","torch":"2.11.0+cu130","driver":null,"warptune":"0.1.0","node":null,"timing":"wall clock of Triton''s interpreter; it proves correctness only","verified":"reference","disturbances":[],"ceilings":null},"spread":0.11719203667957619,"source":"tuned","eligible":true,"superseded":false,"match":null,"default_time_us":62420.943500455905,"runners_up":[],"resources":null,"flops":65536.0,"bytes_moved":6144.0,"calibration":null,"notes":[]}');
CREATE TABLE scheduler (
	id INTEGER NOT NULL, 
	record TEXT NOT NULL, 
	CONSTRAINT scheduler_pk PRIMARY KEY (id), 
	CONSTRAINT scheduler_one_row CHECK (id = 1)
);
INSERT INTO "scheduler" VALUES(1,'{"starting":true,"own_jobs":[1],"fault":null,"stalled":null,"nodes":{}}');
CREATE TABLE tallies (
	subject TEXT NOT NULL, 
	label TEXT NOT NULL, 
	total BIGINT NOT NULL, 
	CONSTRAINT tallies_pk PRIMARY KEY (subject, label)
);
INSERT INTO "tallies" VALUES('trials','ok',4);
INSERT INTO "tallies" VALUES('results','tuned',2);
CREATE TABLE tasks (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	job_id INTEGER NOT NULL, 
	problem_id INTEGER NOT NULL, 
	device TEXT NOT NULL, 
	state TEXT NOT NULL, 
	error TEXT, 
	attempt INTEGER DEFAULT '0' NOT NULL, 
	lost_workers INTEGER DEFAULT '0' NOT NULL, 
	trials INTEGER DEFAULT '0' NOT NULL, 
	failed_trials INTEGER DEFAULT '0' NOT NULL, 
	best_time_us DOUBLE, 
	CONSTRAINT tasks_reason CHECK (state <> 'failed' OR error IS NOT NULL), 
	CONSTRAINT tasks_state CHECK (state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')), 
	CONSTRAINT tasks_device_fk FOREIGN KEY(device) REFERENCES devices ("key"), 
	CONSTRAINT tasks_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id), 
	CONSTRAINT tasks_problem_id_fk FOREIGN KEY(problem_id) REFERENCES problems (id), 
	CONSTRAINT tasks_once UNIQUE (job_id, problem_id)
);
INSERT INTO "tasks" VALUES(1,1,2,'cpu-interpreter','succeeded',NULL,1,0,2,0,6.95249959999273414723e+04);
INSERT INTO "tasks" VALUES(2,1,1,'cpu-interpreter','succeeded',NULL,1,0,2,0,5.37217659993984852917e+04);
CREATE TABLE trials (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	job_id INTEGER NOT NULL, 
	task_id INTEGER NOT NULL, 
	config_digest TEXT NOT NULL, 
	status TEXT NOT NULL, 
	time_us DOUBLE, 
	record TEXT NOT NULL, 
	CONSTRAINT trials_time CHECK (time_us > 0 AND time_us < 1e300), 
	CONSTRAINT trials_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id), 
	CONSTRAINT trials_task_id_fk FOREIGN KEY(task_id) REFERENCES tasks (id), 
	CONSTRAINT trials_once UNIQUE (task_id, config_digest)
);
INSERT INTO "trials" VALUES(1,1,1,'0fd7d774bfa61f787f20ee000f4aa095','ok',6.95249959999273414723e+04,'{"problem":{"m":16,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"config":{"implementation":"portable","block_m":16,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"status":"ok","time_us":69524.99599992734,"detail":null,"command":null,"compile_s":null,"elapsed_s":0.24718370499977027,"resources":null,"fingerprint":"c8a815fbf865c1bb","triton":null}');
INSERT INTO "trials" VALUES(2,1,1,'a75f3fa82507f4b5647a767f80dd55da','ok',1.13031752000097185373e+05,'{"problem":{"m":16,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"config":{"implementation":"portable","block_m":16,"block_n":16,"block_k":32,"num_warps":8,"num_stages":4,"group_m":16,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"status":"ok","time_us":113031.75200009719,"detail":null,"command":null,"compile_s":null,"elapsed_s":0.40459030700003495,"resources":null,"fingerprint":"c8a815fbf865c1bb","triton":null}');
INSERT INTO "trials" VALUES(3,1,2,'0fd7d774bfa61f787f20ee000f4aa095','ok',1.01157134000459336675e+05,'{"problem":{"m":32,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"config":{"implementation":"portable","block_m":16,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"status":"ok","time_us":101157.13400045934,"detail":null,"command":null,"compile_s":null,"elapsed_s":0.22187138499975845,"resources":null,"fingerprint":"c8a815fbf865c1bb","triton":null}');
INSERT INTO "trials" VALUES(4,1,2,'a87bfd6ff91891e2007f2823946e63a6','ok',5.37217659993984852917e+04,'{"problem":{"m":32,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"config":{"implementation":"portable","block_m":32,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"status":"ok","time_us":53721.765999398485,"detail":null,"command":null,"compile_s":null,"elapsed_s":0.28089453400025377,"resources":null,"fingerprint":"c8a815fbf865c1bb","triton":null}');
CREATE TABLE warptune_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT warptune_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "warptune_version" VALUES('0003');
CREATE TABLE winners (
	problem_id INTEGER NOT NULL, 
	device TEXT NOT NULL, 
	triton TEXT NOT NULL, 
	fingerprint TEXT NOT NULL, 
	family TEXT NOT NULL, 
	result_id INTEGER NOT NULL, 
	problem TEXT NOT NULL, 
	config TEXT NOT NULL, 
	source TEXT NOT NULL, 
	measured_at DATETIME NOT NULL, 
	eligible BOOLEAN NOT NULL, calibration TEXT, 
	CONSTRAINT winners_pk PRIMARY KEY (problem_id, device, triton, fingerprint), 
	CONSTRAINT winners_eligible CHECK (eligible), 
	CONSTRAINT winners_device_fk FOREIGN KEY(device) REFERENCES devices ("key"), 
	CONSTRAINT winners_problem_id_fk FOREIGN KEY(problem_id) REFERENCES problems (id), 
	CONSTRAINT winners_result_id_fk FOREIGN KEY(result_id, eligible) REFERENCES results (id, eligible), 
	CONSTRAINT winners_once UNIQUE (result_id)
);
INSERT INTO "winners" VALUES(2,'cpu-interpreter','3.6.0','c8a815fbf865c1bb','ab5d3b110573a97de13dad133f9904ab',1,'{"m":16,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true}','{"implementation":"portable","block_m":16,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1}','tuned','2026-12-29 15:43:14.035651',1,NULL);
INSERT INTO "winners" VALUES(1,'cpu-interpreter','3.6.0','c8a815fbf865c1bb','ab5d3b110573a97de13dad133f9904ab',2,'{"m":32,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true}','{"implementation":"portable","block_m":32,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1}','tuned','2026-12-29 15:43:16.860022',1,NULL);
CREATE TABLE recorded_calls (
	digest TEXT NOT NULL, 
	problem_id INTEGER NOT NULL, 
	stored_at DATETIME NOT NULL, 
	archive BLOB NOT NULL, 
	CONSTRAINT recorded_calls_pk PRIMARY KEY (digest), 
	CONSTRAINT recorded_calls_problem_id_fk FOREIGN KEY(problem_id) REFERENCES problems (id)
);
CREATE TABLE wrong_configs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	problem_id INTEGER NOT NULL, 
	kernel TEXT NOT NULL, 
	sizes TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	record TEXT NOT NULL, 
	CONSTRAINT wrong_configs_problem_id_fk FOREIGN KEY(problem_id) REFERENCES problems (id), 
	CONSTRAINT wrong_configs_once UNIQUE (problem_id, digest)
);
INSERT INTO "wrong_configs" VALUES(1,3,'matmul','97e94f81db840b944d0f83ef6ca907b5','97a414e89ce5aa66928741bec6390e85','{"kernel":"matmul","problem":{"m":17,"n":32,"k":32,"dtype":"float16","layout":"nt","epilogue":"none","bias":false,"scale":false,"residual":false,"out_dtype":null,"aligned":true},"device":"cpu-interpreter","target":"cpu","config":{"implementation":"portable","block_m":16,"block_n":32,"block_k":32,"num_warps":4,"num_stages":5,"group_m":1,"persistent":false,"loads":"pointer","split_k":1,"store_chunks":1},"fingerprint":"c8a815fbf865c1bb","triton":"3.6.0","detail":"A made-up sample","found_at":"2026-12-29T15:43:14.035651Z"}');
CREATE INDEX jobs_by_kernel ON jobs (kernel, id);
CREATE INDEX jobs_by_state ON jobs (state, id);
CREATE INDEX jobs_by_turn ON jobs (turn);
CREATE INDEX problem_fields_by_value ON problem_fields (name, value, problem_id);
CREATE INDEX tasks_by_problem ON tasks (problem_id, device, id);
CREATE INDEX tasks_by_state ON tasks (state, job_id, id);
CREATE UNIQUE INDEX tasks_running_once ON tasks (problem_id, device) WHERE state = 'running';
CREATE INDEX results_by_device ON results (device, id);
CREATE INDEX results_by_digest ON results (digest);
CREATE INDEX results_by_family ON results (family, device, id);
CREATE INDEX results_by_kernel ON results (kernel, device, id);
CREATE INDEX results_by_problem ON results (problem_id, id);
CREATE UNIQUE INDEX results_published_once ON results (digest) WHERE task_id IS NULL;
CREATE INDEX trials_by_job ON trials (job_id, id);
CREATE INDEX winners_by_family ON winners (family, device, result_id);
CREATE INDEX figures_by_problem ON figures (device, problem_id, measured_at);
CREATE INDEX figures_by_time ON figures (measured_at, id);
CREATE INDEX figures_by_version ON figures (latest, kernel, device, triton, fingerprint, source, rivals, log_ratio);
CREATE INDEX trials_failed ON trials (job_id, status, id) WHERE status <> 'ok';
CREATE INDEX wrong_configs_by_sizes ON wrong_configs (kernel, sizes);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',1);
INSERT INTO "sqlite_sequence" VALUES('problems',3);
INSERT INTO "sqlite_sequence" VALUES('tasks',2);
INSERT INTO "sqlite_sequence" VALUES('trials',4);
INSERT INTO "sqlite_sequence" VALUES('results',2);
INSERT INTO "sqlite_sequence" VALUES('wrong_configs',1);
COMMIT;
