-- Trains a recommender on a Postgres table, and writes each user's ten best unseen items back.
--
--   PGHOST=db PGDATABASE=shop cairnflow -f examples/postgres_top10.sql
--
-- The connection comes from the PG* variables and ~/.pgpass, as it would for psql. It expects:
--
--   CREATE TABLE ratings (user_id int, item_id int, rating real);
--   CREATE TABLE top10 (user_id int, item_id int, score real, rank int);

ATTACH 'postgresql://' AS shop;

CREATE OR REPLACE MODEL shop_ratings
OPTIONS (model_type = 'matrix_factorization', user_col = 'user_id', item_col = 'item_id')
AS SELECT user_id, item_id, rating FROM shop.public.ratings;

-- One transaction: readers of top10 see the old recommendations until all the new ones are in.
INSERT OVERWRITE shop.public.top10
SELECT user_id, item_id, score, rank FROM ML.RECOMMEND(MODEL shop_ratings, top_k => 10);
