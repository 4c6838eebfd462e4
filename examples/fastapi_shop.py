"""A shop in which an order and its job commit together, on FastAPI and SQLAlchemy.

pip install ".[sqlalchemy]" fastapi uvicorn aiosqlite     # and asyncpg, for PostgreSQL
make valkey                                               # each of these in its own terminal
cd examples && uvicorn fastapi_shop:api
cd examples && echomq worker fastapi_shop:jobs
curl localhost:8000/orders --json '{"product": "tea", "quantity": 2}'
curl localhost:8000/orders/1

It uses SQLite. For PostgreSQL, set DATABASE_URL=postgresql+asyncpg://USER@HOST/NAME.
"""

import contextlib
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import update
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from echomq import App
from echomq.sqlalchemy import Outbox


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    name: Mapped[str] = mapped_column(primary_key=True)
    stock: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    product: Mapped[str]
    quantity: Mapped[int]
    confirmed: Mapped[bool] = mapped_column(default=False)


engine = create_async_engine(
    os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.sqlite3"), pool_pre_ping=True
)
Session = async_sessionmaker(engine, expire_on_commit=False)
jobs = App()
outbox = Outbox(jobs, engine)


@jobs.task
async def confirm(order_id: int) -> None:
    """A job runs again if its worker dies, so this is safe to repeat."""
    async with Session.begin() as session:
        order = await session.get_one(Order, order_id)
        if not order.confirmed:
            print(f"Thank you for order {order.id}: {order.quantity} of {order.product}")
            order.confirmed = True


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    """A real shop would create its tables with Alembic, `outbox.table` among them."""
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await outbox.acreate_table()
    async with Session.begin() as session:
        if not await session.get(Product, "tea"):
            session.add(Product(name="tea", stock=10))
    async with jobs:
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


class Basket(BaseModel):
    product: str
    quantity: int = Field(gt=0, le=1000)


@api.post("/orders", status_code=201)
async def place_order(basket: Basket) -> dict[str, object]:
    async with Session.begin() as session:
        order = Order(product=basket.product, quantity=basket.quantity)
        session.add(order)
        await session.flush()  # This gives the order its id.

        # The job is a row in this transaction, so Valkey may be down just now.
        handle = await outbox.aenqueue(session, confirm.prepare(order.id))

        taken = await session.scalar(
            update(Product)
            .where(Product.name == order.product, Product.stock >= order.quantity)
            .values(stock=Product.stock - order.quantity)
            .returning(Product.name)
        )
        if not taken:
            raise HTTPException(409, "out of stock")  # This undoes the order and its job.
    return {"id": order.id, "job": handle.id}


@api.get("/orders/{id}")
async def show_order(id: int) -> dict[str, object]:
    async with Session() as session:
        if not (order := await session.get(Order, id)):
            raise HTTPException(404, "there is no such order")
    return {"id": order.id, "confirmed": order.confirmed}
