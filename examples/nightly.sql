-- A whole nightly job: read Postgres, start from last night's model, check it, promote it, write back.
--
--   cairnflow -f examples/nightly.sql -p database=postgresql://etl@db/shop -p worst_rmse=0.9
--
-- If the check fails, the script stops there with status 1, and `live` and the database are as they were.
-- To roll back: ALTER MODEL previous RENAME TO live OR REPLACE.
CREATE EXTERNAL TABLE ratings STORED AS POSTGRES LOCATION $database OPTIONS (dbtable 'ratings');
CREATE EXTERNAL TABLE recommendations STORED AS POSTGRES LOCATION $database OPTIONS (dbtable 'recommendations');

-- The same pairs are held out every night, so that no earlier model has been trained on them.
CREATE VIEW held_out AS SELECT * FROM ratings WHERE (user_id + item_id) % 20 = 0;
CREATE VIEW training AS SELECT * FROM ratings WHERE (user_id + item_id) % 20 <> 0;

CREATE OR REPLACE MODEL candidate
OPTIONS (model_type = 'matrix_factorization', user_col = 'user_id', item_col = 'item_id',
         warm_start_from = 'live', early_stop = true, min_rel_progress = 0.001)
AS SELECT * FROM training;

ASSERT (SELECT rmse FROM ML.EVALUATE(MODEL candidate, TABLE held_out)) <= $worst_rmse
AS 'the candidate is too inaccurate to promote';

ALTER MODEL IF EXISTS live RENAME TO previous OR REPLACE;
ALTER MODEL candidate RENAME TO live;

-- The model has not seen the held-out pairs, so they are left out here, from a longer list.
INSERT OVERWRITE recommendations
SELECT user_id, item_id, score, row_number() OVER (PARTITION BY user_id ORDER BY rank) AS place
FROM ML.RECOMMEND(MODEL live, top_k => 30) LEFT ANTI JOIN held_out USING (user_id, item_id)
QUALIFY place <= 10;
